"""Rewrites: from a core graph to a faster one that computes the same. `phases.py` runs them."""
