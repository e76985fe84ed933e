"""Operators on strings. Most of them run on the host."""
