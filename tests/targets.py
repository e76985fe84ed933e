"""Runs the rewrites of a GPU or a TPU on the CPU, so that their numbers are checked on any machine."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from onnx2jax.runtime import call, executable, freeze, targets


@contextmanager
def pretending(platform):
    """Direct calls of a model that is loaded inside use the rewrites of `platform`, "gpu" or "tpu"."""
    assert platform in ("gpu", "tpu")
    with ExitStack() as stack:
        for module in (call, executable, freeze):
            stack.enter_context(patch.object(module, "target_of", lambda arrays: targets.TARGETS[platform]))
        yield
