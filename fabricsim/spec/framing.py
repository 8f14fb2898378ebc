"""Wire formats as data: the bytes around a payload, field by field."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.link import Delay
from fabricsim.spec.units import Count, Size

MAX_PACKET_BYTES = 2**20


class Framing(Spec):
    name: str = "custom"
    fields: dict[str, Size] = Field(default_factory=dict)
    overhead_bytes: Size | None = Field(default=None, le=MAX_PACKET_BYTES)
    max_payload_bytes: Size = Field(gt=0, le=MAX_PACKET_BYTES)
    min_wire_bytes: Size = Field(default=0, le=MAX_PACKET_BYTES)
    pad_to_bytes: Size = Field(default=1, gt=0, le=4096)
    # A command is one write: an opcode and an address, then its data.
    command_bytes: Size = Field(default=0, le=4096)
    packed_command_bytes: Size = Field(default=0, le=4096)
    max_command_data_bytes: Size | None = Field(default=None, gt=0, le=MAX_PACKET_BYTES)
    commands_per_packet: Count = Field(default=1, le=4096)
    dma_commands: Literal["in-payload", "first-packet", "every-packet"] = "every-packet"
    # Headers of a load's request, of a store's response (0: it has none) and of the data that a load returns.
    request_bytes: Size = Field(default=0, le=4096)
    response_bytes: Size = Field(default=0, le=4096)
    load_header_bytes: Size | None = Field(default=None, le=4096)
    # The overhead is a fit to traffic both ways, so requests and responses take no wire time of their own.
    overhead_holds_answers: bool = False
    # The transport's ACK waits until a store is done, and is its answer.
    ack_answers: bool = False
    # How long an ACK waits for a frame to ride on. With 0 it goes at once, as a packet of its own.
    ack_wait_ps: Delay = 0
    # Links that carry packets inside fixed flits spend part of each flit on their own header.
    flit_bytes: Size = Field(default=1, gt=0, le=4096)
    flit_payload_bytes: Size = Field(default=1, gt=0, le=4096)
    ack_bytes: Size | None = Field(default=None, gt=0, le=4096)
    signal_bytes: Size = Field(default=8, le=4096)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overhead_bytes is None and not self.fields:
            raise KeyProblem("overhead", "missing; add it, as in 'overhead: 64 B', or list the `fields`")
        if self.packet_overhead_bytes > MAX_PACKET_BYTES:
            raise KeyProblem("fields", "add up to more than 1 MiB; check their units")
        if self.flit_payload_bytes > self.flit_bytes:
            raise KeyProblem("flit_payload", "is larger than `flit`; give the whole flit's size there")
        return self

    @property
    def packet_overhead_bytes(self) -> int:
        """Wire bytes of every packet that are neither payload nor a command's header."""
        return sum(self.fields.values()) if self.overhead_bytes is None else self.overhead_bytes
