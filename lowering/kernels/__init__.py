"""Generates machine code for the kernels of `core/kernels`, which XLA then calls from inside its program."""
