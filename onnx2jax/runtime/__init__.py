"""Runs a model: checks a call's inputs, plans its stages, prepares weights and compiles."""
