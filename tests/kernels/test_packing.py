"""NumPy packs weights as XLA does, at the panel widths of every processor."""

import jax
import numpy as np
import pytest

from onnx2jax import core
from onnx2jax.core.kernels.ops import ToPanels, ToWinograd
from onnx2jax.lowering import Context, evaluate
from onnx2jax.runtime.unpacking import as_packed
from tests.models import assert_close, normal
from tests.rewrite.graphs import weight


@pytest.mark.parametrize("width", [8, 24, 64])
@pytest.mark.parametrize("columns", [5, 64, 70])
@pytest.mark.parametrize(("perm", "word"), [((0, 1, 2, 3), 1), ((0, 3, 2, 1), 1), ((0, 3, 2, 1), 2)], ids=str)
def test_panels_and_their_winograd_form(perm, word, columns, width):
    array = np.ascontiguousarray(normal(1, 9, 6, columns).transpose(perm))
    panels = core.apply(ToPanels(width, word), core.transpose(w := weight("w", *array.shape), perm))
    wanted = (panels, core.apply(ToWinograd(), panels)) if word == 1 else (panels,)
    found = core.evaluate_in_numpy(wanted, {w: array}, lambda _: True)
    for y, want in zip(wanted, evaluate(core.Graph((), wanted), Context(), (), {"w": array}), strict=True):
        assert_close(found[y], want, 1e-5)
    packed = as_packed({panels: jax.device_put(found[panels])})
    np.testing.assert_array_equal(packed.unpack(), array)
