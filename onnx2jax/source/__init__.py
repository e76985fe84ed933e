"""Writes a model as JAX source that a person would have written.

`graph.py` expands the model on symbolic sizes. `speller.py` turns its nodes into terms, which are pieces of
Python, by the rules in `idioms.py`, `spellings.py` and `contractions.py`. `layout.py` groups the terms into
functions and loops, and `printing.py` writes those. No text of the model reaches the source, except through
`names.py`.
"""
