"""Wraps a loop as a function of a CPython extension, so that a call costs no more than one of numpy's.

The wrapper checks each argument against the loop's annotation, and reads arrays through numpy's C structures.
"""

import typing
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

_BYTE, _INT, _WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_OBJECT, _HEAD = _BYTE.as_pointer(), ir.ArrayType(_BYTE, object.__basicsize__)
# The first fields of PyArray_Descr and of PyArrayObject, which numpy keeps for its extensions' sake.
_DTYPE = ir.LiteralStructType([_HEAD, _OBJECT, _BYTE, _BYTE, _BYTE])
_CODE, _BYTE_ORDER = 3, 4
_ARRAY = ir.LiteralStructType([_HEAD, _OBJECT, _INT, *[_WORD.as_pointer()] * 2, _OBJECT, _DTYPE.as_pointer(), _INT])
_DATA, _AXES, _SHAPE, _STRIDES, _DESCRIPTION, _FLAGS = 1, 2, 3, 4, 6, 7
_CONTIGUOUS = 1


def _type_of(hint: Any) -> Any:
    """A list is a bare pointer to compiled code, which cannot ask for its length."""
    if hint in (int, float):
        return numba.int64 if hint is int else numba.float64
    if typing.get_origin(hint) is list:
        return numba.types.CPointer(_type_of(*typing.get_args(hint)))
    array, axes = typing.get_args(hint)
    dtype = np.dtype(*typing.get_args(typing.get_args(array)[-1]) or typing.get_args(array))
    return numba.types.Array(numba.from_dtype(dtype), axes, "C")


class _Reader:
    """Writes the code that reads Python objects. `classes` is a tuple that starts with ndarray and TypeError."""

    def __init__(self, context: Any, builder: Any, classes: Any) -> None:
        self._context, self._builder = context, builder
        # Where the code goes on after the call, or after an argument that it refuses; and what it must then free.
        self.over, self.buffers = builder.append_basic_block("over"), list[Any]()
        self._ndarray, self._error = (self.call("PyTuple_GetItem", _OBJECT, classes, _WORD(place)) for place in (0, 1))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in arguments])
        return self._builder.call(cgutils.get_or_insert_function(self._builder.module, kind, name), arguments)

    def require(self, holds: Any, message: str) -> None:
        with self._builder.if_then(self._builder.not_(holds), likely=False):
            text = self._context.insert_const_string(self._builder.module, message)
            self.call("PyErr_SetString", ir.VoidType(), self._error, text)
            self._builder.branch(self.over)

    def read(self, item: Any, kind: Any, message: str) -> Any:
        if isinstance(kind, numba.types.Array):
            return self._array(item, kind, message)
        builder, is_list = self._builder, isinstance(kind, numba.types.CPointer)
        name = "PyList_Size" if is_list else "PyLong_AsLongLong" if kind == numba.int64 else "PyFloat_AsDouble"
        value = self.call(name, ir.DoubleType() if kind == numba.float64 else _WORD, item)
        self.require(cgutils.is_null(builder, self.call("PyErr_Occurred", _OBJECT)), message)
        if not is_list:
            return value
        # A long trace has more arrays than a stack has room for.
        element = self._context.get_data_type(kind.dtype)
        size = builder.mul(value, _WORD(self._context.get_abi_sizeof(element)))
        self.buffers.append(buffer := cgutils.alloca_once(builder, _OBJECT))
        builder.store(self.call("PyMem_Malloc", _OBJECT, size), buffer)
        self.require(cgutils.is_not_null(builder, builder.load(buffer)), "out of memory")
        items = builder.bitcast(builder.load(buffer), element.as_pointer())
        with cgutils.for_range(builder, value) as loop:
            own = self.read(self.call("PyList_GetItem", _OBJECT, item, loop.index), kind.dtype, message)
            self._context.pack_value(builder, kind.dtype, own, builder.gep(items, [loop.index]))
        return items

    def _array(self, item: Any, kind: Any, message: str) -> Any:
        builder, dtype = self._builder, np.dtype(kind.dtype.name)

        def field(record: Any, place: int) -> Any:
            return builder.load(cgutils.gep_inbounds(builder, record, 0, place))

        is_array = self.call("PyObject_IsInstance", _INT, item, self._ndarray)
        self.require(builder.icmp_signed("==", is_array, _INT(1)), message)
        record = builder.bitcast(item, _ARRAY.as_pointer())
        description, fits = field(record, _DESCRIPTION), cgutils.false_bit
        # A 64-bit integer has two codes where `long` is as wide as `long long`.
        for code in (code for code in np.typecodes["All"] if np.dtype(code) == dtype):
            fits = builder.or_(fits, builder.icmp_signed("==", field(description, _CODE), _BYTE(ord(code))))
        for holds in (
            fits,
            builder.icmp_signed("!=", field(description, _BYTE_ORDER), _BYTE(ord(">"))),
            builder.icmp_signed("==", field(record, _AXES), _INT(kind.ndim)),
            cgutils.is_not_null(builder, builder.and_(field(record, _FLAGS), _INT(_CONTIGUOUS))),
        ):
            self.require(holds, message)
        shape, strides = (
            [builder.load(builder.gep(field(record, place), [_WORD(axis)])) for axis in range(kind.ndim)]
            for place in (_SHAPE, _STRIDES)
        )
        array = self._context.make_array(kind)(self._context, builder)
        data = builder.bitcast(field(record, _DATA), array.data.type)
        return populate_array(array, data, shape, strides, dtype.itemsize, meminfo=None)._getvalue()


def entry_of(loop: Callable[..., Any]) -> Any:
    """For METH_FASTCALL. It returns the loop's number, or 0 if that has none."""
    hints = typing.get_type_hints(loop, include_extras=True)
    result = numba.float64 if hints.pop("return") is float else numba.int64
    kinds = {name: _type_of(hint) for name, hint in hints.items()}

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        classes, arguments, count = values
        reader, returned = _Reader(context, builder, classes), cgutils.alloca_once(builder, _OBJECT)
        message = f"{loop.__name__} takes {len(kinds)} arguments"
        reader.require(builder.icmp_signed("==", count, _WORD(len(kinds))), message)
        read = []
        for place, (name, kind) in enumerate(kinds.items()):
            item = builder.load(builder.gep(arguments, [_WORD(place)]))
            read.append(reader.read(item, kind, f"{loop.__name__}: `{name}` must be {kind}"))
        function = context.typing_context.resolve_value_type(loop)
        signature = function.get_call_type(context.typing_context, tuple(kinds.values()), {})
        number = context.get_function(function, signature)(builder, read)
        is_void = signature.return_type == numba.types.none
        number = _WORD(0) if is_void else context.cast(builder, number, signature.return_type, result)
        maker = "PyFloat_FromDouble" if result == numba.float64 else "PyLong_FromLongLong"
        builder.store(reader.call(maker, _OBJECT, number), returned)
        builder.branch(reader.over)
        builder.position_at_end(reader.over)
        for buffer in reader.buffers:
            reader.call("PyMem_Free", ir.VoidType(), builder.load(buffer))
        return builder.load(returned)

    signature = numba.types.voidptr(numba.types.voidptr, numba.types.CPointer(numba.types.voidptr), numba.int64)
    call = intrinsic(lambda _, classes, arguments, count: (signature, generate))

    def entry(classes: Any, arguments: Any, count: int) -> Any:
        return call(classes, arguments, count)

    return numba.cfunc(signature, error_model="numpy", _nrt=False)(entry)
