"""Operators that combine elements along axes: totals, rankings, softmax and normalisations."""
