"""Runs a model. A call goes from `model.py` through `call.py` and `executable.py` to XLA."""
