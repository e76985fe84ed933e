"""Kernels: core ops for which machine code is generated. Only a CPU's rewrites make them, for inference.

A kernel says what to compute and where its operands' elements lie. `lowering/kernels` writes its loops.
"""
