"""Every error a user can cause, and the one signal that the compiler handles itself."""

from onnx2jax.core.text import plain


class Error(Exception):
    """The base of all errors that onnx2jax raises."""

    def __str__(self) -> str:
        """The message with control characters escaped, since it quotes names from the file."""
        return "\n".join(map(plain, super().__str__().split("\n")))


class InvalidModelError(Error):
    """The file cannot be read, or breaks the ONNX specification."""


class UnsupportedError(Error):
    """The model is valid, but needs something that onnx2jax cannot do."""


class ShapeError(Error):
    """The shapes or types of a node's operands do not fit together."""


class InputError(Error):
    """An argument does not fit the model."""


class DynamicShapeError(Error):
    """A shape depends on values that a JAX transformation hides."""


class Undecided(Error):
    """Raised when an answer depends on a symbolic size, or on a value that cannot be read here.

    At load the node's outputs stay open, and in a subgraph the control-flow operator falls back
    on a strategy that can read values. Users meet it only if they take a `Dim` for a number.
    """
