"""Chakra's protobuf messages (MLCommons' et_def.proto), declared here so that nobody needs protoc."""

import io
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, proto
from google.protobuf.message import DecodeError

from fabricsim.files.content import chunks
from fabricsim.traces.streams import MAX_ITEM_BYTES, MAX_STREAM_BYTES

METADATA_NODE, COMP_NODE, SEND_NODE, RECV_NODE, COLLECTIVE_NODE = 1, 4, 5, 6, 7
COMM_TYPES = {0: "all_reduce", 1: "reduce", 2: "all_gather", 3: "gather", 4: "scatter", 5: "broadcast"}
COMM_TYPES |= {6: "all_to_all", 7: "reduce_scatter", 8: "reduce_scatter", 9: "barrier"}

_LENGTH = re.compile(rb"[\x80-\xff]{0,9}[\x00-\x7f]")
# An attribute holds one of these, or a list of them, in fields numbered from 3.
_SCALARS = "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64 bool string bytes"
# Field number to name and type; `*` marks a repeated field. Fields that are left out are skipped when read.
_MESSAGES = {
    **{f"{scalar}_values": {1: f"values *{scalar}"} for scalar in _SCALARS.split()},
    "Attribute": {1: "name string"}
    | {3 + 2 * place: f"{scalar}_val {scalar}" for place, scalar in enumerate(_SCALARS.split())}
    | {4 + 2 * place: f"{scalar}_list {scalar}_values" for place, scalar in enumerate(_SCALARS.split())},
    "GlobalMetadata": {1: "version string", 2: "attr *Attribute"},
    "IOInfo": {1: "values string", 2: "shapes string", 3: "types string"},
    "Node": {1: "id uint64", 2: "name string", 3: "type int32", 4: "ctrl_deps *uint64", 5: "data_deps *uint64"}
    | {6: "start_time_micros uint64", 7: "duration_micros uint64", 8: "inputs IOInfo", 10: "attr *Attribute"},
}


def _declare(*names: str) -> Iterator[Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="chakra.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name == "Attribute":
            message.oneof_decl.add(name="value")
        for number, text in fields.items():
            field_name, kind = text.replace("*", "").split()
            field = message.field.add(name=field_name, number=number)
            field.label = kinds.LABEL_REPEATED if "*" in text else kinds.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            if name == "Attribute" and number > 2:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return (message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names)


GlobalMetadata, Node = _declare("GlobalMetadata", "Node")


def attributes(message: Any) -> dict[str, Any]:
    values = {each.name: getattr(each, kind) for each in message.attr if (kind := each.WhichOneof("value"))}
    return {name: list(value.values) if hasattr(value, "values") else value for name, value in values.items()}


def set_attributes(message: Any, values: Mapping[str, bool | int | str]) -> None:
    for name, value in values.items():
        # ASTRA-sim reads each attribute from the one field that it expects.
        whole = "int32_val" if name in ("comm_src", "comm_dst", "comm_tag") else "int64_val"
        field = {bool: "bool_val", int: whole, str: "string_val"}[type(value)]
        message.attr.add(name=name, **{field: value.encode(errors="replace") if isinstance(value, str) else value})


def read_frames(path: Path) -> Iterator[bytes]:
    """The bytes of each message, which follows its length as a varint. Raises DecodeError."""
    data = b""
    for chunk in chunks(path, MAX_STREAM_BYTES):
        data, at = data + chunk, 0
        while length := _LENGTH.match(data, at):
            size = _varint(length[0])
            if size > MAX_ITEM_BYTES:
                raise DecodeError("a message is too long")
            if length.end() + size > len(data):
                break
            at = length.end() + size
            yield data[at - size : at]
        data = data[at:]
        if len(data) > 2 * MAX_ITEM_BYTES:
            break
    if data:
        raise DecodeError("cut short")


@lru_cache(maxsize=4096)
def _varint(code: bytes) -> int:
    return sum((byte & 127) << 7 * place for place, byte in enumerate(code))


def read_messages(path: Path) -> Iterator[Any]:
    """The metadata, then the nodes. Raises DecodeError."""
    for number, frame in enumerate(read_frames(path)):
        yield (Node if number else GlobalMetadata).FromString(frame)


def framed(message: Any) -> bytes:
    output = io.BytesIO()
    proto.serialize_length_prefixed(message, output)
    return output.getvalue()
