"""Joining the collectives that the host issued to the kernels that ran them, so that each counts once."""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque

from fabricsim.traces.profiler.calls import FRAMEWORK, GLOO, WAIT, HostCall, outermost
from fabricsim.traces.profiler.events import UNKNOWN
from fabricsim.traces.profiler.exchanges import join_launches
from fabricsim.traces.profiler.gpu import Gpu
from fabricsim.traces.recording import CARRIERS, COMMUNICATION, KERNEL, TRANSFERS, Communication, Supplied


def _issued(gpu: Gpu, backend: str) -> list[HostCall]:
    """Each collective that the host issued, with its kernels. Gloo's run on the CPU, off the fabric."""
    timeline = gpu.timeline
    calls = outermost([call for call in gpu.events.calls if call.level < GLOO])
    by_id = {layer.external_id: call for call in calls for layer in (call, *call.inner)}
    for call in calls:
        inside = gpu.launched[bisect_left(gpu.launched_ns, call.start_ns) : bisect_left(gpu.launched_ns, call.end_ns)]
        ops = [op for op in inside if timeline.threads[op] == call.thread]
        call.kernels = tuple(op for op in ops if op in gpu.batches)
        call.others = tuple(op for op in ops if timeline.kinds[op] == KERNEL)
    claimed = {op for call in calls for op in call.kernels}
    for op in gpu.batches.keys() - claimed:
        if gpu.used[op] and gpu.external_ids[op] > 0 and (owner := by_id.get(int(gpu.external_ids[op]))):
            owner.kernels = tuple(sorted((*owner.kernels, op), key=timeline.starts_ns.__getitem__))
    idle: dict[str | None, list[HostCall]] = defaultdict(list)
    for call in calls:
        if not call.kernels:
            idle[call.facts.op].append(call)
    on_cpu = set()
    for gloo in sorted((call for call in gpu.events.calls if call.level == GLOO), key=lambda call: call.start_ns):
        if at := bisect_right(idle[gloo.facts.op], gloo.start_ns, key=lambda call: call.start_ns):
            call = idle[gloo.facts.op].pop(at - 1)
            call.facts.fill_from(gloo.facts)
            if backend != "gloo":
                on_cpu.add(call)
                gpu.recording.notes[f"{call.facts.op} over gloo runs on the CPU, and counts as host time"] += 1
    return [call for call in calls if call not in on_cpu]


def _join_kernels(gpu: Gpu, calls: list[HostCall]) -> list[HostCall]:
    """Copy each call's description to its kernels. Returns the calls that have no kernel."""
    without: list[HostCall] = []
    for call in calls:
        own = all(each.level == FRAMEWORK and "c10d" not in each.name for each in (call, *call.inner))
        if own and call.others and not call.kernels:
            op = max(call.others, key=lambda op: gpu.timeline.ends_ns[op] - gpu.timeline.starts_ns[op])
            call.kernels, gpu.batches[op], gpu.timeline.kinds[op] = (op,), [Communication()], COMMUNICATION
            gpu.recording.notes[f"the kernel '{gpu.events.names[op][:40]}' is taken to be {call.name}"] += 1
        if not call.kernels:
            if call.facts.op != "coalesced":
                without.append(call)
            continue
        first = call.kernels[0]
        if call.facts.op == "coalesced":
            # It carries the calls before it, whatever its name says.
            gpu.batches[first][0].op = "coalesced"
        else:
            call.facts.fill_from(gpu.batches[first][0])
            gpu.batches[first] = [call.facts]
            gpu.claimed.add(first)
        for op in call.kernels[1:]:
            gpu.absorb(op, into=first)
    return without


def _join_leftovers(gpu: Gpu, without: list[HostCall]) -> list[HostCall]:
    """Match the kernels that no call claims. Returns the calls that still have no kernel."""
    timeline, taken = gpu.timeline, set[HostCall]()
    just_before: dict[int | None, list[HostCall]] = defaultdict(list)
    by_op: dict[str | None, deque[HostCall]] = defaultdict(deque)
    for call in without:
        just_before[gpu.next_launch(call.end_ns)].append(call)
        by_op[call.facts.op if call.facts.op != "all_to_all" else "sendrecv"].append(call)
    for op in sorted(gpu.batches.keys() - gpu.claimed, key=timeline.starts_ns.__getitem__):
        kernel = gpu.batches[op][0]
        earlier = by_op[kernel.op if kernel.op != "all_to_all" else "sendrecv"]
        if timeline.threads[op] == UNKNOWN and earlier and earlier[0].start_ns <= timeline.starts_ns[op]:
            # Its launch was not recorded, but such kernels run in the order of their calls.
            batch = [earlier.popleft()]
        else:
            batch = [call for call in just_before[op] if kernel.op in (*CARRIERS, call.facts.op)]
        if batch := [call for call in batch if call not in taken]:
            taken.update(batch)
            for call in batch:
                call.facts.fill_from(kernel if kernel.op == call.facts.op else Communication(dtype=kernel.dtype))
            gpu.batches[op] = [call.facts for call in batch]
    return [call for call in without if call not in taken]


def _add_without_kernels(gpu: Gpu, calls: list[HostCall]) -> None:
    """Each waits for what was launched before it, and holds what is launched after it or its `wait_tensor`."""
    timeline, needed_ns = gpu.timeline, _when_needed(calls, gpu.events.calls)
    launched = [op for op in gpu.launched if gpu.used[op]] if calls else []
    previous: tuple[int, int] | None = None
    for call in calls:
        at = bisect_left(launched, call.end_ns, key=timeline.launches_ns.__getitem__)
        gpu.recording.notes["a collective has no kernel, so the work launched after it waits for it"] += 1
        if previous and previous[0] == at and {call.facts.op, gpu.batches[previous[1]][0].op} <= set(TRANSFERS):
            gpu.batches[previous[1]].append(call.facts)
            continue
        producer = launched[at - 1] if at else None
        start_ns = call.start_ns if producer is None else max(call.start_ns, timeline.ends_ns[producer])
        end_ns = max(call.end_ns, start_ns)
        at_use = bisect_left(launched, needed_ns[call], key=timeline.launches_ns.__getitem__)
        # The first launch may be on a side stream, so the producer's own stream waits too.
        following = launched[at_use : at_use + 64]
        same = (op for op in following if producer is not None and timeline.streams[op] == timeline.streams[producer])
        consumers = [op for op in (next(same, None), *following[:1]) if op is not None]
        if consumers:
            start_ns, end_ns = (min(each, timeline.starts_ns[consumers[0]]) for each in (start_ns, end_ns))
        op = timeline.add(gpu.spare_stream, start_ns, end_ns, call.end_ns - 1)
        gpu.events.names.append(call.name)
        gpu.batches[op], previous = [call.facts], (at, op)
        timeline.known[op] += [] if producer is None else [producer]
        for consumer in consumers:
            timeline.known[consumer].append(op)


def _when_needed(calls: list[HostCall], all_calls: list[HostCall]) -> dict[HostCall, int]:
    """A functional collective's result is needed at its `wait_tensor`; any other's at once."""
    needed_ns = {call: call.end_ns for call in calls}
    issued = [call for call in calls if "c10d_functional" in call.name]
    pending: list[HostCall] = []
    for call in sorted(issued + [each for each in all_calls if each.level == WAIT], key=lambda call: call.start_ns):
        if call.level != WAIT:
            pending = [*pending[-256:], call]
        elif pending:
            waited = next((each for each in pending if call.facts.whole == each.facts.whole), pending[0])
            pending.remove(waited)
            needed_ns[waited] = max(call.start_ns, waited.end_ns)
    return needed_ns


def find_collectives(gpu: Gpu, backend: str, supplied: Supplied) -> None:
    without = _join_leftovers(gpu, _join_kernels(gpu, _issued(gpu, backend)))
    join_launches(gpu, supplied)
    # A group of one launches nothing, since it has nothing to do.
    _add_without_kernels(gpu, [call for call in without if 1 not in (call.facts.group_size, gpu.recording.world_size)])
