"""Keeps in bf16 the fp32 weights that autocast rounds, while scripts go on seeing fp32."""
