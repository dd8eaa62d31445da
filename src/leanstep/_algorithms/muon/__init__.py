"""Muon: its rule, its iteration, its class, and which of a model's parameters it takes."""
