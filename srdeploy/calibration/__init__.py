"""Choosing how a graph becomes INT8 or FP16, from what it does on real pictures."""
