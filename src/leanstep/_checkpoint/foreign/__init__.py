"""Reads the state that other libraries' optimizers have saved."""
