"""Prepares a step for the parameters that take it, and runs it."""
