"""Adafactor (Shazeer and Stern, 2018), as transformers has it."""
