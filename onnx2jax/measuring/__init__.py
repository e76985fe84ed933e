"""Timing on this machine, and the tuner that picks forms by it."""
