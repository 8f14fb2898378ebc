"""C structs declared as annotated classes, so that Python, numpy and compiled code share one memory."""

import ctypes
from typing import Annotated, Any, Protocol, TypeVar, cast, get_args, get_origin

T = TypeVar("T")

CACHE_LINE_BYTES = 64
HOOK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)

i8 = Annotated[int, ctypes.c_int8]
i16 = Annotated[int, ctypes.c_int16]
i32 = Annotated[int, ctypes.c_int32]
i64 = Annotated[int, ctypes.c_int64]
f64 = Annotated[float, ctypes.c_double]


class Table(Protocol[T]):
    """A pointer to records or numbers. Indexing gives a record by reference and checks no bounds."""

    def __getitem__(self, index: int) -> T: ...

    def __setitem__(self, index: int, value: T) -> None: ...


def _ctype(annotation: Any) -> Any:
    if annotation in (int, float):
        return ctypes.c_int64 if annotation is int else ctypes.c_double
    if get_origin(annotation) is Table:
        return ctypes.POINTER(_ctype(get_args(annotation)[0]))
    return get_args(annotation)[1] if get_origin(annotation) is Annotated else annotation


def record(cls: type[T]) -> type[T]:
    """A record that extends another starts with its fields."""
    fields = [each for each in getattr(cls, "_fields_", ()) if each[0] != "padding"]
    fields += [(name, _ctype(annotation)) for name, annotation in cls.__annotations__.items()]
    # A record that nearly fills a cache line is padded to it, so that none straddles two.
    size = ctypes.sizeof(type("Unpadded", (ctypes.Structure,), {"_fields_": fields}))
    if size == CACHE_LINE_BYTES - 8:
        fields.append(("padding", ctypes.c_int64))
    members: dict[str, Any] = {
        "_fields_": fields,
        "__doc__": cls.__doc__,
        "__module__": cls.__module__,
        "__slots__": (),
    }
    members["_defaults_"] = {name: vars(cls)[name] for name in cls.__annotations__ if name in vars(cls)}
    return cast(type[T], type(cls.__name__, (ctypes.Structure,), members))


def prefetch(table: Table[T], index: int) -> None:
    """Compiled, this asks the processor to start loading `table[index]`."""


def call(address: int, first: Any, second: Any, third: Any) -> None:
    """Call the C function at `address` with three records."""
    HOOK(address)(*map(ctypes.addressof, (first, second, third)))
