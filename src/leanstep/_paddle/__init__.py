"""Continues a PaddlePaddle run."""
