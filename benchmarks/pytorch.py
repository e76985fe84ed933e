"""Gradients, and forward plus backward time, beside the PyTorch networks that the models came from.

python -m benchmarks.pytorch                          both, on all models
python -m benchmarks.pytorch --measures=gradients     only the check of the gradients
python -m benchmarks.pytorch unet --measures=time

Both sides run in evaluation mode, and differentiate one random weighting of the output.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import torch
from absl import flags

import onnx2jax
from benchmarks import harness, zoo
from benchmarks.harness import Setting
from benchmarks.torch_peer import NETWORKS, as_numpy, finish, use_setting
from benchmarks.zoo.feeds import Feeds, normal
from onnx2jax.cli.console import Report, progress
from onnx2jax.core.dtypes import Array
from onnx2jax.core.text import duration, table
from onnx2jax.measuring.timing import awaited, race

GRADIENT_TOLERANCE = 1e-3  # of the largest gradient

# resnet50's exporter folds BatchNorm into the kernels, which leaves no weights to compare.
_SAME_WEIGHTS = ("minilm", "unet")

_MEASURES = flags.DEFINE_list("measures", ["gradients", "time"], "What to compare.")


@dataclass(frozen=True)
class Steps:
    """One training step on each side. PyTorch's leaves its gradients in the network."""

    model: onnx2jax.Model
    network: torch.nn.Module
    ours: Callable[[], object]
    theirs: Callable[[], None]


def _steps(name: str, setting: Setting) -> Steps:
    case, device = zoo.fetch(name, setting.zoo), use_setting(setting)
    model, network = setting.load(case), NETWORKS[name]().to(device)
    tensors = [torch.from_numpy(x).to(device) for x in case.inputs.values()]
    want = as_numpy(network(*tensors))
    harness.verified(list(model.run(case.inputs).values()), [want])
    weighting = normal(np.random.default_rng(0), *want.shape)
    torch_weighting = torch.from_numpy(weighting).to(device)

    def loss(
        params: Mapping[str, jax.Array], model: onnx2jax.Model, inputs: Feeds, by: jax.Array
    ) -> jax.Array:
        (output,) = model.run(inputs, params=params).values()
        return jnp.sum(output * by)

    def theirs() -> None:
        network.zero_grad()
        (network(*tensors) * torch_weighting).sum().backward()
        finish(device)

    operands = (model.params, model, *jax.device_put((case.inputs, weighting)))
    return Steps(model, network, awaited(jax.jit(jax.value_and_grad(loss)), *operands), theirs)


def _gradients(steps: Steps) -> dict[str, float]:
    """Compares the gradient of each param with PyTorch's.

    Exporters rename, reshape and transpose weights, and merge equal ones, so they are paired by value.
    """
    _, ours = jax.tree.map(np.asarray, steps.ours())
    steps.theirs()
    names = {np.asarray(weight).tobytes(): name for name, weight in steps.model.params.items()}
    want: dict[str, Array] = {}
    for torch_name, parameter in steps.network.named_parameters():
        matches = [(names[key], gradient) for key, gradient in _layouts(parameter) if key in names]
        if not matches:
            raise onnx2jax.Error(f'no param of the model has the values of PyTorch\'s "{torch_name}"')
        name, gradient = matches[0]
        want[name] = want.get(name, 0) + gradient.reshape(ours[name].shape)
    largest = max(np.abs(gradient).max() for gradient in want.values())
    error = np.max([np.abs(ours[name] - gradient).max() for name, gradient in want.items()]) / largest
    return {"tensors": len(want), "weights": sum(x.size for x in want.values()), "error": float(error)}


def _layouts(parameter: torch.Tensor) -> Iterator[tuple[bytes, Array]]:
    """The bytes of a parameter in each order that an exporter may store, with its gradient in that order."""
    assert parameter.grad is not None
    weight, gradient = as_numpy(parameter), as_numpy(parameter.grad)
    yield weight.tobytes(), gradient
    if weight.ndim == 2:
        yield weight.T.tobytes(), gradient.T


def _times(steps: Steps, setting: Setting) -> dict[str, float]:
    ours, theirs = race({"onnx2jax": steps.ours, "pytorch": steps.theirs}, setting.schedule).values()
    return {"onnx2jax": ours.seconds, "pytorch": theirs.seconds, "over_pytorch": ours.over(theirs)}


def compare(names: Sequence[str], setting: Setting) -> Report:
    measures = harness.chosen(_MEASURES.value, dict.fromkeys(_MEASURES.default))
    gradients, times = {}, {}
    for name in harness.chosen(names, NETWORKS):
        is_checked = "gradients" in measures and name in _SAME_WEIGHTS
        if is_checked or "time" in measures:
            with progress(name):
                steps = _steps(name, setting)
                if is_checked:
                    gradients[name] = _gradients(steps)
                if "time" in measures:
                    times[name] = _times(steps, setting)
    holds = all(x["error"] <= GRADIENT_TOLERANCE for x in gradients.values())
    return Report({"gradients": gradients, "time": times}, _lines(gradients, times), succeeded=holds)


def _lines(
    gradients: Mapping[str, Mapping[str, float]], times: Mapping[str, Mapping[str, float]]
) -> list[str]:
    checks = [["gradients", "tensors", "weights", "error", f"within {GRADIENT_TOLERANCE:g}"]]
    for name, x in gradients.items():
        verdict = "yes" if x["error"] <= GRADIENT_TOLERANCE else "NO"
        checks.append([name, f"{x['tensors']}", f"{x['weights']:,}", f"{x['error']:.1e}", verdict])
    speeds = [["forward + backward", "onnx2jax", "PyTorch eager", "time ratio"]]
    for name, x in times.items():
        speeds.append([name, duration(x["onnx2jax"]), duration(x["pytorch"]), f"{x['over_pytorch']:.2f}"])
    return [line for rows in (checks, speeds) if rows[1:] for line in ("", *table(rows))][1:]


if __name__ == "__main__":
    harness.start(compare)
