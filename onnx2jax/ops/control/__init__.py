"""Branches and loops, and the sequences and optionals that they pass around."""
