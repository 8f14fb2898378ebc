"""Teaches Numba the core's records: a record or table is one raw pointer, with no reference count."""

import ctypes
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing import signature, templates
from numba.extending import lower_builtin, lower_getattr_generic, lower_setattr_generic, models, register_model

from fabricsim.packet.core.records import call, prefetch

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class Pointer(types.Type):  # type: ignore[misc]
    def __init__(self, ctype: Any) -> None:
        self.ctype = ctype
        super().__init__(f"{type(self).__name__}.{ctype.__module__}.{ctype.__name__}")


class RecordPointer(Pointer):
    pass


class TablePointer(Pointer):
    pass


class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Pointer) -> None:
        super().__init__(manager, numba_type, _BYTE_POINTER)


def _numba_type(ctype: Any) -> Any:
    """Every integer is read as 64 bits, so that arithmetic matches Python's."""
    if issubclass(ctype, ctypes.Structure):
        return RecordPointer(ctype)
    if issubclass(ctype, ctypes._Pointer):
        return TablePointer(ctype._type_)
    return types.float64 if ctype is ctypes.c_double else types.int64


def _stored_type(ctype: Any) -> Any:
    if issubclass(ctype, ctypes._Pointer):
        return _BYTE_POINTER
    return ir.DoubleType() if ctype is ctypes.c_double else ir.IntType(8 * ctypes.sizeof(ctype))


def _tag(builder: Any, access: Any, name: str) -> None:
    """Tell LLVM that different fields never overlap, so that it keeps them in registers."""
    add = builder.module.add_metadata
    field = add([name, add(["fabricsim"]), _INT64(0)])
    access.set_metadata("tbaa", add([field, field, _INT64(0)]))


def _load(builder: Any, address: Any, ctype: Any, name: str) -> Any:
    if issubclass(ctype, ctypes.Structure):
        return address
    value = builder.load(builder.bitcast(address, _stored_type(ctype).as_pointer()))
    _tag(builder, value, name)
    return builder.sext(value, _INT64) if isinstance(value.type, ir.IntType) else value


def _store(context: Any, builder: Any, address: Any, ctype: Any, name: str, value: Any, given: Any) -> None:
    stored = _stored_type(ctype)
    value = context.cast(builder, value, given, _numba_type(ctype))
    if isinstance(stored, ir.IntType):
        value = builder.trunc(value, stored)
    _tag(builder, builder.store(value, builder.bitcast(address, stored.as_pointer())), name)


def _field(builder: Any, record: RecordPointer, pointer: Any, name: str) -> tuple[Any, Any, str]:
    address = builder.gep(pointer, [_INT64(getattr(record.ctype, name).offset)], inbounds=True)
    return address, dict(record.ctype._fields_)[name], f"{record.ctype.__name__}.{name}"


def _item(builder: Any, table: TablePointer, pointer: Any, index: Any) -> tuple[Any, Any, str]:
    address = builder.gep(pointer, [builder.mul(index, _INT64(ctypes.sizeof(table.ctype)))])
    return address, table.ctype, table.ctype.__name__


class _Fields(templates.AttributeTemplate):  # type: ignore[misc]
    key = RecordPointer

    def generic_resolve(self, record: RecordPointer, name: str) -> Any:
        ctype = dict(record.ctype._fields_).get(name)
        return ctype and _numba_type(ctype)


def _get_field(context: Any, builder: Any, record: RecordPointer, pointer: Any, name: str) -> Any:
    return _load(builder, *_field(builder, record, pointer, name))


def _set_field(context: Any, builder: Any, call: Any, values: Any, name: str) -> None:
    _store(context, builder, *_field(builder, call.args[0], values[0], name), values[1], call.args[1])


def _get_item(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return _load(builder, *_item(builder, call.args[0], *values))


def _set_item(context: Any, builder: Any, call: Any, values: Any) -> Any:
    _store(context, builder, *_item(builder, call.args[0], *values[:2]), values[2], call.args[2])
    return context.get_dummy_value()


def _prefetch(context: Any, builder: Any, call: Any, values: Any) -> Any:
    kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
    intrinsic = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
    # For writing, into every cache level, of data.
    builder.call(intrinsic, [_item(builder, call.args[0], *values)[0], _INT32(1), _INT32(3), _INT32(1)])
    return context.get_dummy_value()


def _call(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER] * 3)
    builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])
    return context.get_dummy_value()


def _register_call() -> None:
    def generic(self: Any, arguments: Any, keywords: Any) -> Any:
        return signature(types.none, types.int64, *arguments[1:])

    templates.infer_global(call)(type("Call", (templates.AbstractTemplate,), {"generic": generic}))
    lower_builtin(call, types.Integer, RecordPointer, RecordPointer, RecordPointer)(_call)


def _register_indexing(function: Any, lowering: Any, returns_item: bool, *more: Any) -> None:
    def generic(self: Any, arguments: Any, keywords: Any) -> Any:
        table = arguments[0]
        if not isinstance(table, TablePointer):
            return None
        item = _numba_type(table.ctype)
        return signature(item if returns_item else types.none, table, types.int64, *[item] * len(more))

    templates.infer_global(function)(type("Indexing", (templates.AbstractTemplate,), {"generic": generic}))
    lower_builtin(function, TablePointer, types.Integer, *more)(lowering)


def register() -> None:
    register_model(RecordPointer)(_PointerModel)
    register_model(TablePointer)(_PointerModel)
    templates.infer_getattr(_Fields)
    lower_getattr_generic(RecordPointer)(_get_field)
    lower_setattr_generic(RecordPointer)(_set_field)
    _register_indexing(operator.getitem, _get_item, True)
    _register_indexing(operator.setitem, _set_item, False, types.Any)
    _register_indexing(prefetch, _prefetch, False)
    _register_call()
