import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import onnx2jax
from tests.models import build, check, f32, integers, normal, reference

both_losses = pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])


@both_losses
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("operands", ["x, t", "x, t, w"])
def test_ignored_labels(op, reduction, operands):
    labels = integers(0, 4, 3, 2, 5, dtype=np.int32)
    labels[1:, 0] = -100
    body = f'y = {op}<reduction="{reduction}", ignore_index=-100>({operands})'
    check(body, {"x": normal(3, 4, 2, 5), "t": labels}, {"w": normal(4) ** 2}, opset=12, want=reference)


@both_losses
def test_an_ignored_sample_has_no_effect_even_if_it_is_not_finite(op):
    x, labels = f32([[-np.inf, np.nan], np.log([0.5, 0.5])]), np.array([7, 1])
    model = check(
        f"y = {op}<ignore_index=7>(x, t, w)", {"x": x, "t": labels}, {"w": f32([2, 3])}, want=np.log(2)
    )
    by_weight, by_score = jax.grad(model.apply, (0, 1))(model.params, x, labels)
    assert by_score[0].tolist() == [0, 0]
    assert np.isfinite(by_weight["w"]).all()


@both_losses
def test_half_precision_sums_do_not_overflow(op):
    inputs = {"x": np.log(np.full((100_000, 2), 0.5)).astype(np.float16), "t": integers(0, 2, 100_000)}
    check(f"y = {op}(x, t)", inputs, want=np.log(2), tolerance=1e-3)


def test_a_tiny_loss_keeps_its_digits_and_ties_count():
    for scores, want in (([0, -20, -20], 2 * np.exp(-20)), ([3, 3, 3], np.log(3))):
        check("y = SoftmaxCrossEntropyLoss(x, t)", {"x": f32([scores]), "t": np.array([0])}, want=want)


@both_losses
def test_no_samples(op):
    check(f'y = {op}<reduction="sum">(x, t)', {"x": normal(0, 3), "t": integers(0, 3, 0)}, want=0)


@both_losses
def test_gradients(op):
    with jax.enable_x64(True):
        x, labels, weights = normal(3, 4, 2, dtype=np.float64), integers(0, 4, 3, 2), {"w": np.arange(1.0, 5)}
        model = onnx2jax.load(build(f"y = {op}<ignore_index=1>(x, t, w)", {"x": x, "t": labels}, weights))
        check_grads(lambda params, x: model.apply(params, x, labels), (model.params, x), order=1)


@both_losses
def test_labels_must_match_the_scores(op):
    model = build(f"y = {op}(x, t)", {"x": normal(3, 4), "t": integers(0, 4, 1)}, symbolic=False)
    with pytest.raises(onnx2jax.ShapeError, match="the target is"):
        onnx2jax.load(model)
