"""Operators that slide a window over a tensor: convolutions and pools."""
