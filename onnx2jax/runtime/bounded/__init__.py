"""Calls whose sizes are bounded rather than fixed: direct calls in buckets, and `Model.padded`."""
