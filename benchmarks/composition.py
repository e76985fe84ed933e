"""What a model costs inside JAX's transformations, beside the best alternative to each.

python -m benchmarks.composition              all comparisons
python -m benchmarks.composition vmap grad    some of them
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness, zoo
from benchmarks.harness import Setting
from benchmarks.zoo.feeds import Feeds, normal
from onnx2jax import Model
from onnx2jax.cli.console import Report, progress
from onnx2jax.core.text import duration, table
from onnx2jax.measuring.timing import Call, awaited, race

_POPULATION = 4096

Params = Mapping[str, jax.Array]


@dataclass(frozen=True)
class Pair:
    """Two calls to compare in time, whose results must be equal."""

    ours: Call
    baseline: Call
    baseline_name: str


def _transposed(params: Params) -> Params:
    """The params transposed from ONNX's layout to the one that a JAX program would keep."""
    return {name: x.T for name, x in params.items()}


def _by_hand(precision: str, params: Params, x: jax.Array) -> jax.Array:
    """The model policy_mlp, as one would write it in JAX."""
    for layer, activation in (("net.0", jax.nn.elu), ("net.2", jax.nn.elu), ("net.4", jnp.tanh)):
        x = activation(jnp.dot(x, params[f"{layer}.weight"], precision=precision) + params[f"{layer}.bias"])
    return x


def _policy(setting: Setting) -> tuple[Model, jax.Array]:
    case = zoo.fetch("policy_mlp", setting.zoo)
    return setting.load(case), jax.device_put(case.inputs["obs"])


def _vmap(setting: Setting) -> Pair:
    case = zoo.fetch("policy_mlp", setting.zoo)
    peer, xs = setting.onnxruntime(case.path), normal(np.random.default_rng(0), _POPULATION, 1, 48)
    mapped = jax.jit(jax.vmap(Model.__call__, in_axes=(None, 0)))
    return Pair(
        awaited(mapped, setting.load(case), xs),
        lambda: np.array([peer.call({"obs": x})[0] for x in xs]),
        f"{_POPULATION:,} calls of ONNX Runtime",
    )


def _call(setting: Setting) -> Pair:
    model, x = _policy(setting)
    by_hand = jax.jit(partial(_by_hand, setting.precision))
    return Pair(awaited(model, x), awaited(by_hand, _transposed(model.params), x), "hand-written JAX")


def _grad(batch: int, setting: Setting) -> Pair:
    model, _ = _policy(setting)
    xs = jax.device_put(normal(np.random.default_rng(0), batch, 1, 48))

    def step(apply: Callable[[Params, jax.Array], jax.Array]) -> Call:
        def loss(params: Params, xs: jax.Array) -> jax.Array:
            return jnp.mean(jax.vmap(partial(apply, params))(xs) ** 2)

        return awaited(jax.jit(jax.value_and_grad(loss)), model.params, xs)

    by_hand = step(lambda params, x: _by_hand(setting.precision, _transposed(params), x))
    return Pair(step(model.apply), by_hand, "hand-written JAX")


def _frozen(name: str, setting: Setting) -> Pair:
    case = zoo.fetch(name, setting.zoo)
    model = setting.load(case)

    @jax.jit
    def outer(model: Model, inputs: Feeds) -> object:
        return model.run(inputs)

    return Pair(awaited(outer, model.frozen(), case.inputs), awaited(model.run, case.inputs), "a direct call")


COMPARISONS: dict[str, dict[str, Callable[[Setting], Pair]]] = {
    "vmap": {f"policy_mlp, vmap over {_POPULATION:,}": _vmap},
    "call": {"policy_mlp, one direct call": _call},
    "grad": {f"policy_mlp, value_and_grad over {n:,}": partial(_grad, n) for n in (1, _POPULATION)},
    "frozen": {f"{x}, frozen() inside jit": partial(_frozen, x) for x in ("resnet50", "minilm_int4")},
}


def composition(names: Sequence[str], setting: Setting) -> Report:
    makers = {
        title: make for x in harness.chosen(names, COMPARISONS) for title, make in COMPARISONS[x].items()
    }
    rows, data = [["what", "beside", "onnx2jax", "baseline", "time ratio"]], []
    for i, (title, make) in enumerate(makers.items(), start=1):
        with progress(f"[{i}/{len(makers)}] {title}"):
            pair = make(setting)
            harness.verified(jax.tree.leaves(pair.ours()), jax.tree.leaves(pair.baseline()))
            ours, baseline = race({"ours": pair.ours, "baseline": pair.baseline}, setting.schedule).values()
        ratio = ours.over(baseline)
        rows.append(
            [title, pair.baseline_name, duration(ours.seconds), duration(baseline.seconds), f"{ratio:.3f}"]
        )
        seconds = {"onnx2jax": ours.seconds, "baseline": baseline.seconds}
        data.append({"what": title, "beside": pair.baseline_name, **seconds, "over_baseline": ratio})
    return Report({"comparisons": data, "table": rows}, table(rows, left=2))


if __name__ == "__main__":
    harness.start(composition)
