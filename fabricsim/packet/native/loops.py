"""Calling the compiled functions of `fabricsim.loops`. A call's arguments lie in memory as Numba lays out a tuple."""

import array as typed
import ctypes
import functools
import itertools
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from fabricsim.loops import finish, knots, max_plus, ports, routing
from fabricsim.packet.native.loader import address_of, is_interpreted

LOOPS: tuple[Callable[..., None], ...] = (
    finish.finish_even,
    finish.finish_uneven,
    knots.interpolate,
    max_plus.max_plus,
    ports.port_times,
    routing.copies_once,
    routing.draw_reads,
    routing.draw_rows,
)

Arguments = ParamSpec("Arguments")
_BYTES: Any = ctypes.c_char * 0


class Parameter(NamedTuple):
    """An integer has no axes."""

    dtype: np.dtype[Any]
    axes: int
    is_list: bool


def _parameter(hint: Any) -> Parameter:
    if hint is int:
        return Parameter(np.dtype(np.int64), 0, False)
    if typing.get_origin(hint) is list:
        return _parameter(*typing.get_args(hint))._replace(is_list=True)
    array, axes = typing.get_args(hint)
    return Parameter(np.dtype(*typing.get_args(typing.get_args(array)[-1]) or typing.get_args(array)), axes, False)


def parameters_of(loop: Callable[..., None]) -> list[Parameter]:
    return [_parameter(hint) for name, hint in loop.__annotations__.items() if name != "return"]


def _words(array: np.ndarray, parameter: Parameter) -> tuple[int, ...]:
    """Numba's array: no owner, no parent, and then what numpy knows of it."""
    if array.dtype != parameter.dtype or array.ndim != parameter.axes:
        raise TypeError(f"a loop takes a {parameter}, not {array.dtype} of shape {array.shape}")
    # This refuses an array that is not contiguous, and is three times as quick as `array.ctypes`.
    address = ctypes.addressof(_BYTES.from_buffer(array))
    return (0, 0, array.size, array.itemsize, address, *array.shape, *array.strides)


def _packed(words: Iterable[int]) -> Any:
    return _BYTES.from_buffer(typed.array("q", words))


@functools.cache
def compiled(loop: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """One of LOOPS, compiled unless NUMBA_DISABLE_JIT is set. It takes no keywords."""
    if is_interpreted():
        return loop
    entry, parameters = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of(loop.__name__)), parameters_of(loop)

    def call(*arguments: Any) -> None:
        words, tables = list[int](), []
        for value, parameter in zip(arguments, parameters, strict=True):
            if parameter.is_list:
                tables.append(_packed(itertools.chain(*[_words(each, parameter) for each in value])))
                words.append(ctypes.addressof(tables[-1]))
            elif parameter.axes:
                words += _words(value, parameter)
            else:
                words.append(value)
        entry(_packed(words))

    return typing.cast(Callable[Arguments, None], call)
