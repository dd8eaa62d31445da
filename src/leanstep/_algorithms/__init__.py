"""One file for each update rule, with the optimizer class that users call."""
