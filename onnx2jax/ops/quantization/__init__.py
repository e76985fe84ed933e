"""Operators on tensors that are stored as small integers."""
