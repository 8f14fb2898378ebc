"""What the profiler's events say about a collective. Up to five nested events describe one, each in part."""

import math
import re
import sys
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from fabricsim.spec.topology import MAX_GPUS
from fabricsim.traces.kernel_names import COLLECTIVE, Role, function_of, op_named
from fabricsim.traces.recording import Communication, dtype_named, listed, whole_number, whole_numbers

# From the most telling to the least: the backend's record, the c10d op, `nccl:...`, and a framework's own op.
RECORD, C10D, ANNOTATION, FRAMEWORK, GLOO, WAIT = range(6)

_FRAMEWORK_OP = re.compile(rf"(?!aten)\w+::(?!\w*(matmul|gemm))\w*({COLLECTIVE})\w*|_?c10d_functional\w*::broadcast_?")
_KERNEL_DTYPE = re.compile(r"(?<![a-z])(bfloat16|bf16|half|f16|float|f32|double|f64)(?![a-z\d])")
# The argument of a kernel under which another profiler's reader puts what it knows the kernel to carry.
CARRIED = "carried"


class Carried(tuple[Communication, ...]):
    """A type that no file's JSON can have."""


@dataclass(slots=True, eq=False)
class HostCall:
    """A span of time on a host thread in which a collective is issued, or waited for."""

    name: str
    level: int
    thread: int
    start_ns: int
    end_ns: int
    external_id: int
    facts: Communication
    # The communication kernels that it launched, and the others.
    kernels: tuple[int, ...] = ()
    others: tuple[int, ...] = ()
    inner: list["HostCall"] = field(default_factory=list)


@lru_cache(maxsize=4096)
def call_level(name: str) -> int | None:
    if name == "record_param_comms":
        return RECORD
    if name.endswith("functional::wait_tensor"):
        return WAIT
    for prefixes, level in ((("c10d::",), C10D), (("nccl:", "rccl:"), ANNOTATION), (("gloo:",), GLOO)):
        if name.startswith(prefixes):
            return level if op_named(name) and "monitored" not in name else None
    return FRAMEWORK if _FRAMEWORK_OP.fullmatch(name[:200]) else None


@lru_cache(maxsize=4096)
def _dtype_in(name: str) -> str | None:
    typed = _KERNEL_DTYPE.search(name.lower().replace("(anonymous", "").partition("(")[0])
    return dtype_named(typed[1]) if typed else None


def describe_kernel(name: str, role: Role | None, args: dict[str, Any]) -> Communication:
    if isinstance(batch := args.get(CARRIED), Carried):
        return replace(batch[0], beside=batch[1:])
    facts = _from_record(args) or Communication()
    op, facts.phase = role or Role(op_named(function_of(name)))
    facts.op = facts.op or op
    # Only a reduction's kernel is compiled for its type; the others move bytes.
    if op in ("all_reduce", "reduce_scatter", "reduce"):
        facts.dtype = facts.dtype or _dtype_in(name)
    return facts


@lru_cache(maxsize=256)
def _numbers_in(text: str) -> tuple[int, ...] | None:
    """Cached, since thousands of events spell out the same group."""
    return whole_numbers(text)


def _from_record(args: dict[str, Any]) -> Communication | None:
    op = op_named(str(args.get("Collective name", "")))
    if op is None:
        return None
    sent, received = whole_number(args.get("In msg nelems")), whole_number(args.get("Out msg nelems"))
    facts = Communication(op, sent, dtype=dtype_named(str(args.get("dtype"))))
    facts.group_size = whole_number(args.get("Group size")) or None
    if op == "all_gather":
        facts.whole, facts.shard = None if facts.group_size else received, sent
    elif op == "recv":
        facts.whole = received or sent
    if "Process Group Name" in args:
        facts.process_group = sys.intern(str(args["Process Group Name"]))
    facts.members = _numbers_in(str(args.get("Process Group Ranks")))
    first, stride = whole_number(args.get("Global rank start")), whole_number(args.get("Global rank stride"))
    if facts.members is None and first is not None and stride and 0 < (facts.group_size or 0) <= MAX_GPUS:
        facts.members = tuple(range(first, first + stride * (facts.group_size or 0), stride))
    if op == "all_to_all":
        facts.splits = _numbers_in(str(args.get("In split size")))
    facts.peer = whole_number(args.get("Dst Rank" if op == "send" else "Src Rank"))
    return facts


def _elements(dims: Any) -> int | None:
    """The elements of a tensor or a list of tensors. An empty list means that the shape was not recorded."""
    if isinstance(dims, list) and dims and all(isinstance(inner, list) for inner in dims):
        counts = [_elements(inner) if inner else 1 for inner in dims]
        return None if None in counts else sum(filter(None, counts))
    numbers = whole_numbers(dims)
    return None if numbers is None else math.prod(numbers[:64])


def _from_inputs(name: str, level: int, args: dict[str, Any]) -> Communication:
    dims, values = (dict(enumerate(listed(args.get(key)))) for key in ("Input Dims", "Concrete Inputs"))
    dtypes = [dtype_named(str(each)) for each in listed(args.get("Input type"))]
    counts = {place: _elements(each) for place, each in dims.items()}
    # A typed input without dimensions is a tensor of one element.
    counts |= {place: 1 for place, dtype in enumerate(dtypes) if dtype and dims.get(place) == []}
    op = op_named(name.rpartition(":")[2])
    facts = Communication(op, dtype=next(filter(None, dtypes), None))
    if level != C10D:
        count = next((count for count in counts.values() if count is not None), None)
        facts.whole, facts.shard = (None, count) if op == "all_gather" else (count, None)
        if "c10d_functional" in name:
            facts.splits = whole_numbers(values.get(2)) if op == "all_to_all" else None
            facts.group_size = whole_number(values.get({"all_gather": 1, "reduce_scatter": 2}.get(str(op), -1))) or None
    elif op in ("all_gather", "reduce_scatter"):
        facts.whole, facts.shard = counts.get(op != "all_gather"), counts.get(op == "all_gather")
    elif op == "all_to_all":
        each = [_elements(tensor) for tensor in listed(dims.get(1))]
        facts.whole, facts.splits = counts.get(1), whole_numbers(values.get(4) if "base" in name else each)
    else:
        facts.whole, facts.peer = counts.get(0), whole_number(values.get(3 if op == "reduce" else 2))
        facts.tag = whole_number(values.get(3)) if op in ("send", "recv") else None
    return facts


def describe_call(
    name: str, args: dict[str, Any], thread: int, start_ns: int, end_ns: int, external_id: int
) -> HostCall | None:
    level = call_level(name)
    assert level is not None
    facts = _from_record(args) if level == RECORD else _from_inputs(name, level, args)
    return HostCall(sys.intern(name), level, thread, start_ns, end_ns, external_id, facts) if facts else None


def outermost(calls: list[HostCall]) -> list[HostCall]:
    """One call for each collective, in order of time, with the facts of all the events nested in it."""
    found: list[HostCall] = []
    for call in sorted(calls, key=lambda call: (call.thread, call.start_ns, -call.end_ns, call.level % FRAMEWORK)):
        outer = found[-1] if found else None
        if (
            outer is None
            or outer.thread != call.thread
            or (call.start_ns >= outer.end_ns and call.end_ns > outer.end_ns)
        ):
            found.append(call)
        elif call.level != FRAMEWORK and any(e.level == call.level and e.end_ns <= call.start_ns for e in outer.inner):
            # A framework's op that issues a second collective.
            outer.end_ns = call.start_ns
            found.append(call)
        else:
            outer.inner.append(call)
    for call in found:
        # The inner of two framework ops is the nearer to what ran.
        layers = sorted([*reversed(call.inner), call], key=lambda layer: layer.level)
        facts = Communication("barrier" if call.facts.op == "barrier" else layers[0].facts.op)
        for layer in layers:
            if layer.facts.op == facts.op:
                facts.fill_from(layer.facts)
        call.facts = facts
    return sorted(found, key=lambda call: call.start_ns)
