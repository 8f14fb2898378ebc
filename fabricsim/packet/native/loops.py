"""The compiled functions of `fabricsim.loops`, as built-in functions. `extension.py` makes their entries."""

import ctypes
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fabricsim.loops import chance, decoding, finish, kernels, knots, max_plus, ports, protocols, routing, steps
from fabricsim.packet.native.loader import address_of, is_interpreted

LOOPS: tuple[Callable[..., Any], ...] = (
    *(chance.may_be_struck, chance.noise_offsets),
    *(decoding.book_blocks, decoding.note_outputs, decoding.lengthen, decoding.sum_by_rank),
    *(finish.finish_even, finish.finish_uneven),
    *(kernels.steady_times, kernels.add_attention, kernels.add_experts, kernels.slowest_rank),
    *(knots.interpolate, knots.interpolate_growing),
    max_plus.max_plus,
    *(ports.blend, ports.expert_amounts, ports.own_loads, ports.port_times, ports.raise_to_table, ports.row_means),
    protocols.add_protocol,
    *(routing.copies_to, routing.draw_reads, routing.draw_rows),
    *(steps.add_where, steps.sum_rows, steps.sum_timings, steps.split_steps),
)

Loop = TypeVar("Loop", bound=Callable[..., Any])
_METH_FASTCALL = 0x80


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("entry", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _compiled(loop: Loop) -> Loop:
    """One of LOOPS, compiled unless NUMBA_DISABLE_JIT is set. It takes no keywords."""
    if is_interpreted():
        return loop
    definition = _PyMethodDef(loop.__name__.encode(), address_of(loop.__name__), _METH_FASTCALL)
    prototype: Any = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    make = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    # The function holds its own definition, which must outlive it.
    function: Loop = make(ctypes.addressof(definition), (np.ndarray, TypeError, definition), None)
    return function


# A cache would hide each loop's signature from the type checker.
if TYPE_CHECKING:
    compiled = _compiled
else:
    compiled = functools.cache(_compiled)
