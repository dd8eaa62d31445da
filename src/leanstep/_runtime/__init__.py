"""Runs the stages of a step on an optimizer's tensors."""
