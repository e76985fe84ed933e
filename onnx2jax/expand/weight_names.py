"""What the name of a float tensor says about whether it was learned."""

import re
from dataclasses import dataclass

from onnx2jax.reader.exporters import is_generated, tidied

_LEARNED = {
    "w", "b", "weight", "weights", "bias", "biases", "kernel", "alpha", "beta", "gamma", "gain", "slope",
    "slopes", "scale", "scales", "temperature", "token", "tokens", "emb", "embed", "embedding", "embeddings",
    "coef", "coefficient", "coefficients", "intercept", "intercepts", "param", "params", "variable", "lora",
    "log", "logit", "learned", "learnable", "trainable",
}  # fmt: skip
_FIXED = {
    "mean", "std", "stddev", "var", "variance", "mask", "anchor", "anchors", "grid", "stride", "strides",
    "cos", "sin", "cache", "cached",
}  # fmt: skip
_NUMBER = re.compile(
    r"""(^|[/.])(fill_)?const(ant)?(?![a-z])    # most exporters
    | ^scalar_tensor | ^val_\d+$                # PyTorch's dynamo exporter
    | cst\d*$                                   # skl2onnx
    | /[xy](:\d+)?$                             # tf2onnx, for an operand such as "mul/y:0"
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CONSTANT_NODE = re.compile(r"(.*/)?Constant(_\d+)?_output_0.*")
_FILLED = re.compile(r"(new_)?(zeros|ones|full)(_like)?(_\d+)*")
# More names that tools make up, besides those that `is_generated` knows.
_NUMBERED = re.compile(r"(where|masked_fill|stack|repeat|index|sqrt|pow)(_\d+)*|(var|initializer)_\d+")


@dataclass(frozen=True)
class WeightName:
    is_made_up: bool  # by a tool, and not by the model's author
    is_attribute: bool  # the author's name for a module's parameter or buffer
    says_learned: bool  # such as "bias" or "logit_scale"
    says_fixed: bool  # such as "running_mean" or "anchors"
    says_number: bool  # what exporters call a number from the source
    is_shared: bool  # such a name that jax2onnx gives to numbers and to weights alike
    says_constant_node: bool  # what PyTorch's TorchScript exporter calls the output of a Constant
    says_filled: bool  # such as "zeros"
    words: tuple[str, ...]  # those of its last part, if the author chose them

    @staticmethod
    def of(name: str, *, is_from_pytorch: bool) -> "WeightName":
        name = tidied(name)
        is_filled, is_number = bool(_FILLED.fullmatch(name)), bool(_NUMBER.search(name))
        is_variable = "/ReadVariableOp" in name  # only TensorFlow's variables get this name
        is_made_up = is_generated(name) or bool(_NUMBERED.fullmatch(name)) or is_filled or is_number
        words = () if is_made_up else _last_words(name)
        says_learned = is_variable or not _LEARNED.isdisjoint(words)
        return WeightName(
            is_made_up=is_made_up and not is_variable,
            is_attribute=not is_made_up and (is_from_pytorch or bool(re.fullmatch(r"\w+(\.\w+)+", name))),
            says_learned=says_learned,
            says_fixed=not says_learned and not _FIXED.isdisjoint(words[-1:]),
            says_number=is_number and not is_variable,
            is_shared=bool(re.fullmatch(r"const_\d+", name)),
            says_constant_node=bool(_CONSTANT_NODE.fullmatch(name)),
            says_filled=is_filled,
            words=words,
        )


def _last_words(name: str) -> tuple[str, ...]:
    """The words in the last part of a name that has any: ("running", "mean") for "layer.0.running_mean"."""
    parts = (re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part) for part in reversed(re.split(r"[./]", name)))
    return tuple(word.lower() for word in next(filter(None, parts), ()))
