"""Ways to look at a model by its layers: a picture, a profile, and a count of its arithmetic."""
