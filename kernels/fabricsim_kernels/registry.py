"""The implementations of each op that capture and calibration choose from."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from fabricsim.compute.ops import DIMENSIONS, KernelSet, Op
from fabricsim.spec.errors import InputError, suggest

Function = TypeVar("Function", bound=Callable[..., Any])
# The FP8 operands that an implementation takes. Only `block` serves no other precision.
Scales = Literal["tensor", "block", "both"]


class Unsupported(Exception):
    """Raised by an implementation for a GPU or a shape that it does not serve. A reason, if given, is reported."""


class Implementation(NamedTuple):
    name: str
    kernels: KernelSet
    run: Callable[..., Any]
    scales: Scales = "tensor"

    def serves(self, op: Op) -> bool:
        return self.scales in ("both", "block" if op.precision == "fp8-block" else "tensor")


# By op, then by name.
IMPLEMENTATIONS: dict[str, dict[str, Implementation]] = {kind: {} for kind in DIMENSIONS}


def registered() -> list[Implementation]:
    return [each for kernels in IMPLEMENTATIONS.values() for each in kernels.values()]


def register(
    op: str, name: str, kernels: KernelSet = "fused", *, scales: Scales = "tensor"
) -> Callable[[Function], Function]:
    """Decorates a function with the arguments and results of `fabricsim_kernels.layer.plain.<op>`.

    It is called once before any CUDA graph is captured, so it may compile and plan then.
    """
    for what, word, choices in (
        ("an op", op, DIMENSIONS),
        ("a kernel set", kernels, get_args(KernelSet)),
        ("a kind of scales", scales, get_args(Scales)),
    ):
        if word not in choices:
            raise InputError(f"register: '{word}' is not {what}; {suggest(word, choices)}")
    for others in IMPLEMENTATIONS.values():
        if name in others and others[name].kernels != kernels:
            raise InputError(f"register: '{name}' already names kernels of the set '{others[name].kernels}'; rename it")

    def add(function: Function) -> Function:
        IMPLEMENTATIONS[op][name] = Implementation(name, kernels, function, scales)
        return function

    return add
