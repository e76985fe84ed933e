"""A scikit-learn pipeline, trained here on the digits that come with that library."""

from pathlib import Path

import numpy as np
from numpy.random import Generator
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.zoo.feeds import Feeds, normal


def sklearn_forest(path: Path, rng: Generator) -> list[Feeds]:
    x, y = load_digits(return_X_y=True)
    x = x.astype(np.float32)
    model = make_pipeline(StandardScaler(), RandomForestClassifier(100, random_state=0)).fit(x, y)
    path.write_bytes(to_onnx(model, x[:1], options={"zipmap": False}).SerializeToString())
    return [{"X": x[:count] + normal(rng, count, 64)} for count in (1024, 3)]
