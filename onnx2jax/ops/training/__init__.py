"""Losses, gradients and optimizers."""
