"""Runs the rewrites of a GPU or a TPU on the CPU, so that their numbers are checked on any machine."""

import re
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import jax

from onnx2jax.runtime import executable, freeze


@contextmanager
def pretending(platform):
    """Direct calls of a model that is loaded inside use the rewrites of `platform`, "gpu" or "tpu"."""
    assert platform in ("gpu", "tpu")
    with ExitStack() as stack:
        for module in (executable, freeze):
            stack.enter_context(
                patch.object(module, "target_of", lambda arrays: executable.TARGETS[platform])
            )
        yield


def for_cuda(model, inputs):
    """The text of the program that is lowered for CUDA. An input may be a `jax.ShapeDtypeStruct`."""
    exported = jax.export.export(jax.jit(lambda model, inputs: model.run(inputs)), platforms=["cuda"])
    return exported(model, inputs).mlir_module()


def signatures(text, op):
    """For each use of an op in a program's text, the element types of its operands and then of its result."""
    lines = (line.rpartition(" : ")[2] for line in text.splitlines() if f"stablehlo.{op}" in line)
    return [tuple(re.findall(r"tensor<(?:\d+x)*(\w+)>", line)) for line in lines]
