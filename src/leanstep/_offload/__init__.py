"""Keeps state and gradients in host memory, and moves them to the device and back."""
