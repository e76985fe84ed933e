"""Recovers a model's layers from the structure of its core graph, and never from names."""
