"""Loads a small trained ONNX model, and shows its signature, a prediction, a vmap and a gradient."""

from pathlib import Path

import jax
import numpy as np
from shapes import noisy_shapes

import onnx2jax

SHADES = " .:+*#"


def shaded(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Each value as an index into SHADES."""
    return np.digitize(values, np.linspace(low, high, len(SHADES) - 1))


def draw(*panels: tuple[str, np.ndarray, str]) -> None:
    """Panels of (title, indices, characters), side by side. Every other row, as characters are tall."""
    columns = [
        [title.ljust(indices.shape[1]), *("".join(characters[i] for i in row) for row in indices[::2])]
        for title, indices, characters in panels
    ]
    for parts in zip(*columns, strict=True):
        print("  " + " | ".join(parts))


def main() -> None:
    path = Path(__file__).with_name("shapes.onnx")
    model = onnx2jax.load(path)
    print("1. A network that finds discs and crosses in noise. Its shapes are inferred symbolically.\n")
    print(model)
    print("  and inside it,", onnx2jax.infer_shapes(path)["quarter"])

    images, labels = noisy_shapes(np.random.default_rng(1), 1, 32, 32)
    found = model(images).argmax(axis=1)
    print(f"\n2. model(image) labels {(found == labels).mean():.1%} of the pixels correctly.\n")
    draw(("image", shaded(images[0, 0], 0.2, 1.4), SHADES), ("o disc, x cross", np.asarray(found[0]), " ox"))

    def accuracy(noise):
        noisier = images + noise * jax.random.normal(jax.random.key(0), images.shape)
        return (model(noisier).argmax(axis=1) == labels).mean()

    levels = np.array([0, 0.5, 1, 2], np.float32)
    print("\n3. jax.vmap tries four levels of extra noise in one call.\n")
    for level, score in zip(levels, jax.vmap(accuracy)(levels), strict=True):
        print(f"  noise {level:.1f}: {score:.1%} correct")

    slope = np.abs(jax.grad(lambda x: model(x)[:, 2].sum())(images)[0, 0])
    print("\n4. jax.grad shows which pixels decide how much of the image is a cross.\n")
    draw(
        ("truth", labels[0], " ox"), ("size of the gradient", shaded(slope / slope.max(), 0.15, 0.7), SHADES)
    )


if __name__ == "__main__":
    main()
