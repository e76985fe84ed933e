"""Synthetic data for shapes.onnx: discs and crosses under noise."""

import numpy as np

CLASSES = ("background", "disc", "cross")
_CELL = 16  # each shape has a square of this side to itself


def noisy_shapes(
    rng: np.random.Generator, batch: int, height: int, width: int, *, aligned: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Images of shape [batch, 1, height, width], and the class of each pixel.

    Unless `aligned`, the image's edges cut through shapes.
    """
    shift = rng.integers(0, 1 if aligned else _CELL, (2, batch, 1, 1))
    row, y = np.divmod(np.arange(height)[:, None] + shift[0], _CELL)
    column, x = np.divmod(np.arange(width) + shift[1], _CELL)
    cells = rng.random((4, batch, height // _CELL + 2, width // _CELL + 2))
    kind, size, down, right = cells[:, np.arange(batch)[:, None, None], row, column]
    radius = 4.5 + 2 * size
    dy, dx = np.abs(y - 6.5 - 2 * down), np.abs(x - 6.5 - 2 * right)
    disc = (kind < 0.45) & (np.hypot(dy, dx) < radius)
    cross = (kind > 0.55) & (np.maximum(dy, dx) < radius) & (np.minimum(dy, dx) < 1.6)
    labels = disc + 2 * cross
    images = (labels > 0) + 0.5 * rng.standard_normal(labels.shape)
    return images[:, None].astype(np.float32), labels
