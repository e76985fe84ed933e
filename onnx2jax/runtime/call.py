"""One call of a model, from its arguments to its outputs."""

import inspect
import warnings
from collections.abc import Hashable, Mapping, Sequence

import jax

from onnx2jax import core
from onnx2jax.core import InputError, ShapeError
from onnx2jax.lowering.types import X64_ADVICE
from onnx2jax.runtime.inputs import Arguments, key_data
from onnx2jax.runtime.plan import Ending, Step, plans_for
from onnx2jax.runtime.planner import Planner
from onnx2jax.runtime.program import Program, check_names
from onnx2jax.runtime.weights import Weights

MANY_SHAPES = 16
_LIBRARIES = ("onnx2jax", "jax", "contextlib")  # whose frames lie between the user's call and a warning


class Runtime:
    """A Program with its plans, and the warnings that it has given. It compares as its Program does."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.plans = plans_for(program.digest)
        self._warned: set[str] = set()
        self._expansions = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Runtime) and self.program == other.program

    def __hash__(self) -> int:
        return hash(self.program)

    def __repr__(self) -> str:
        return repr(self.program)

    def __reduce__(self) -> tuple[object, ...]:
        return Runtime, (self.program,)

    def named(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        names = self.program.positional
        if len(args) > len(names):
            raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), but got {len(args)}")
        if twice := kwargs.keys() & names[: len(args)]:
            raise InputError(f'input "{min(twice)}" is given both by position and by name')
        return dict(zip(names, args, strict=False)) | dict(kwargs)

    def arguments(self, inputs: Mapping[str, object]) -> Arguments:
        program = self.program
        if fixed := inputs.keys() & program.options.constants.keys():
            raise InputError(f'input "{min(fixed)}" was fixed by load(..., constants=...), so leave it out')
        check_names("the model has no input", inputs, program.accepted)
        if missing := [name for name in program.required if name not in inputs]:
            specs = "; ".join(str(spec) for spec in program.signature[0] if spec.name in missing)
            raise InputError(f"missing input{'s' if len(missing) > 1 else ''} {specs}")
        arguments = Arguments(program.options.context, {}, [], {})
        for name, declared in program.accepted.items():
            if name in inputs or (declared.kinds[0] == "optional" and name in program.positional):
                arguments.add(declared, inputs.get(name))
        return arguments

    def call(self, weights: Weights, arguments: Arguments, key: object) -> tuple[list[object], list[Step]]:
        """The outputs, and the steps that led to them."""
        arrays = arguments.arrays
        arrays.append(key_data(key))
        taken: list[tuple[Step, Hashable]] = []

        def run(step: Step) -> Hashable:
            if step.uses_key and key is None:
                self._warn(
                    "the model draws random numbers, and without rng_key= every call repeats the same noise"
                )
            operands = [arrays[x] if isinstance(x, int) else x for x in step.operands]
            results = step.stage(weights, operands, arguments.sizes)
            arrays.extend(results)
            taken.append((step, step.outcome(results)))
            return taken[-1][1]

        self._check_types()
        signature = (tuple(arguments.forms.items()), jax.enable_x64.value)
        step = self.plans.first_steps.get(signature)
        while isinstance(step, Step):
            step = step.following.get(run(step))
        ending = step or self._plan(
            Planner(self.program, self.plans, arguments, taken.copy(), run), signature
        )
        return [assemble(arrays) for assemble in ending.outputs], [step for step, _ in taken]

    def _plan(self, planner: Planner, signature: Hashable) -> Ending:
        self._expansions += 1
        if self._expansions == MANY_SHAPES:
            self._warn(
                f"the model has been compiled for {MANY_SHAPES} different shapes, and each new one costs a "
                "compilation. Pad the inputs to a few fixed sizes, with a mask if the model takes one"
            )
        try:
            return planner.plan(self.plans.first_steps, signature)
        except core.Undecided as error:
            raise ShapeError(
                f"{error}. This cannot be exported with symbolic sizes: give that axis a fixed size"
            ) from None

    def _check_types(self) -> None:
        if not jax.enable_x64.value and self.program.uses_float64:
            self._warn(
                f"the model is float64, but runs in float32. {X64_ADVICE}, or pass dtype=float32 to load"
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=_user_level())


def _user_level() -> int:
    """The `stacklevel`, for our caller, of the nearest frame that is the user's."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return level
