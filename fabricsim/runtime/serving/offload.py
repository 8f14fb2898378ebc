"""Contexts that wait are copied to host memory or a store, and read back if their GPUs have dropped them by then.

A store's port that crashes loses the contexts that are striped over it. One that is cut off keeps them, but they cannot
be read until it is back. New ones go to the other ports.
Left out: the GPU's time for the copies, and reading ahead of the call that needs a context.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any

import simpy

from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.guard import Joins
from fabricsim.runtime.serving.transfers import Copying, Outside, context_bytes, send_between
from fabricsim.spec.offload import Offload
from fabricsim.spec.units import PS_PER_S, ceil_div

if TYPE_CHECKING:
    from fabricsim.runtime.serving.scheduler import Rank

# Both assumed: what copies get of PCIe 5 x16's 63 GB/s, and a GPU's share of the 2 TB in a DGX H100.
HOST_BPS, HOST_BYTES = 50e9, 256 * 10**9
_FIGURES = ("written_bytes", "read_bytes", "evicted_bytes", "lost_bytes", "unreachable_bytes", "peak_bytes")

_Process = Generator[simpy.Event, Any, None]
_Ports = tuple[int, ...]


def _tokens(chain: list[Context]) -> int:
    return chain[-1].tokens if chain else 0


class _Tier:
    """One rank's host memory, or the store. The contexts used longest ago go first, children before their parents."""

    def __init__(self, capacity_bytes: float) -> None:
        self._capacity_bytes, self.used_bytes = capacity_bytes, 0
        self._held: OrderedDict[Context, int] = OrderedDict()
        # Of a store: the ports that each is striped over.
        self.ports_of: dict[Context, _Ports] = {}
        # Those that were written with the fixed state at their end, and those that are being written.
        self._with_state: set[Context] = set()
        self.coming: set[Context] = set()

    def prefix(
        self, chain: list[Context], needs_state: bool = False, reaches: Callable[[_Ports], bool] = lambda ports: True
    ) -> list[Context]:
        """As much of the chain as is here, on ports that can be reached."""
        is_here = (each in self._held and reaches(self.ports_of[each]) for each in chain)
        count = next((number for number, found in enumerate(is_here) if not found), len(chain))
        while needs_state and count and chain[count - 1] not in self._with_state:
            count -= 1
        return chain[:count]

    def touch(self, chain: list[Context]) -> None:
        for context in filter(self._held.__contains__, reversed(chain)):
            self._held.move_to_end(context)

    def add(self, chain: list[Context], new: list[Context], size_bytes: int, ports: _Ports) -> int:
        """Returns the bytes that had to go."""
        for context in new:
            own_bytes = size_bytes * (context.tokens - context.start) // (new[-1].tokens - new[0].start)
            self.used_bytes += own_bytes - self._held.get(context, 0)
            self._held[context], self.ports_of[context] = own_bytes, ports
        self._with_state.add(chain[-1])
        self.touch(chain)
        full_bytes = self.used_bytes
        while self.used_bytes > self._capacity_bytes:
            self._drop(next(iter(self._held)))
        return full_bytes - self.used_bytes

    def _drop(self, context: Context) -> None:
        self.used_bytes -= self._held.pop(context)
        self._with_state.discard(context)
        del self.ports_of[context]

    def lose(self, ports: Set[int]) -> int:
        """Returns the bytes of the contexts that had a stripe on these."""
        full_bytes = self.used_bytes
        for context in [each for each, own in self.ports_of.items() if not ports.isdisjoint(own)]:
            self._drop(context)
        return full_bytes - self.used_bytes


class Offloading:
    def __init__(self, env: simpy.Environment, spec: Offload, ports: Sequence[int]) -> None:
        """`ports` are the store's places on the fabric."""
        self._env, self._spec, self.ports = env, spec, tuple(ports)
        self._crashed: Set[int] = frozenset()
        self._joins: Joins = lambda gpus, ports: True
        # In all tiers.
        self._used_bytes = 0
        self._store, self._hosts = _Tier(spec.capacity_bytes or float("inf")), dict["Rank", _Tier]()
        # One copy at a time in each direction, on a rank's host links or behind some ports of the store.
        self._turns = defaultdict[object, simpy.Resource](partial(simpy.Resource, env))
        self._figures = Counter(dict.fromkeys(_FIGURES, 0))

    @property
    def figures(self) -> dict[str, int]:
        return dict(self._figures)

    def review_ports(self, crashed: Set[int], joins: Joins) -> None:
        """All the ports that are crashed now, and who has a path to which."""
        if crashed - self._crashed:
            self._lose(self._store.lose(crashed))
        self._crashed, self._joins = crashed, joins

    def lose_hosts(self, ranks: Iterable["Rank"]) -> None:
        """Of a replica that stops. It restarts without its copies."""
        self._lose(sum(self._hosts.pop(rank).used_bytes for rank in ranks if rank in self._hosts))

    def _lose(self, size_bytes: int) -> None:
        self._figures["lost_bytes"] += size_bytes
        self._used_bytes -= size_bytes

    def _reaches(self, rank: "Rank", ports: _Ports) -> bool:
        return self._crashed.isdisjoint(ports) and self._joins(rank.gpus, ports)

    def _ports_for(self, rank: "Rank", request: int) -> _Ports:
        """A request's contexts are striped over as many of the store's ports as the rank has GPUs."""
        ports = self.ports
        if not self._reaches(rank, ports):
            ports = tuple(port for port in ports if self._reaches(rank, (port,))) or ports
        width = min(len(rank.gpus), len(ports))
        return tuple(ports[(request * width + at) % len(ports)] for at in range(width))

    def _tier(self, rank: "Rank") -> _Tier:
        if self._spec.to == "store":
            return self._store
        return self._hosts.setdefault(rank, _Tier((self._spec.capacity_bytes or HOST_BYTES) * len(rank.gpus)))

    def _hold(self, place: object, time_ps: int) -> _Process:
        with self._turns[place].request() as turn:
            yield turn
            yield self._env.timeout(time_ps)

    def _copy(self, rank: "Rank", ports: _Ports, reads: bool, size_bytes: int) -> Copying:
        spec = self._spec
        self._figures["read_bytes" if reads else "written_bytes"] += size_bytes
        yield self._env.timeout(spec.latency_ps)
        if spec.to == "host":
            each_bytes = ceil_div(size_bytes, len(rank.gpus))
            yield from self._hold((rank, reads), round(each_bytes * PS_PER_S / (spec.bandwidth_Bps or HOST_BPS)))
            return True
        port_ps = round(size_bytes / len(ports) * PS_PER_S / spec.bandwidth_Bps) if spec.bandwidth_Bps else 0
        behind = [self._env.process(self._hold((port, reads), port_ps)) for port in ports]
        ends = (ports, rank.gpus) if reads else (rank.gpus, ports)
        if has_come := (yield from send_between(rank.replica, *ends, size_bytes)):
            yield self._env.all_of(behind)
        if has_come and self._crashed.isdisjoint(ports):
            return True
        if not rank.replica.stopped:
            self._figures["unreachable_bytes" if reads else "lost_bytes"] += size_bytes
        return False

    def _write(self, rank: "Rank", request: int, context: Context) -> _Process:
        """Its blocks stay on the GPUs until they have been copied."""
        tier, chain = self._tier(rank), rank.lend(context.chain())
        held = tier.prefix(chain, reaches=partial(self._reaches, rank))
        new = [each for each in chain[len(held) :] if each not in tier.coming]
        if new:
            tier.coming.update(new)
            size_bytes = context_bytes(rank.replica.footprint, chain[-1].tokens, new[0].start)
            ports = self._ports_for(rank, request)
            has_come = yield from self._copy(rank, ports, False, size_bytes)
            tier.coming.difference_update(new)
            if has_come and not rank.replica.stopped:
                before_bytes = tier.used_bytes
                self._figures["evicted_bytes"] += tier.add(chain, new, size_bytes, ports)
                self._used_bytes += tier.used_bytes - before_bytes
                self._figures["peak_bytes"] = max(self._figures["peak_bytes"], self._used_bytes)
        rank.release_lent(chain)

    def save(self, rank: "Rank", request: int, context: Context) -> None:
        """In the background."""
        self._env.process(self._write(rank, request, context))

    def _readable(self, rank: "Rank", chain: list[Context]) -> list[Context]:
        return self._tier(rank).prefix(chain, bool(rank.paging.state_blocks), partial(self._reaches, rank))

    def _has_more(self, rank: "Rank", chain: list[Context], tokens: int) -> bool:
        readable = max(tokens, _tokens(self._readable(rank, chain)))
        if (held := _tokens(self._tier(rank).prefix(chain, bool(rank.paging.state_blocks)))) > readable:
            self._figures["unreachable_bytes"] += context_bytes(rank.replica.footprint, held, readable)
        return readable > tokens

    def _read(self, rank: "Rank", chain: list[Context], size_bytes: int) -> Copying:
        """The last `size_bytes` of what it has, each context from its own ports, and all at once."""
        tier, held, shares_bytes = self._tier(rank), self._readable(rank, chain), Counter[_Ports]()
        for context in reversed(held):
            from_here_bytes = min(size_bytes, context_bytes(rank.replica.footprint, held[-1].tokens, context.start))
            shares_bytes[tier.ports_of[context]] += from_here_bytes - shares_bytes.total()
            if from_here_bytes == size_bytes:
                break
        copies = [self._copy(rank, ports, True, share_bytes) for ports, share_bytes in shares_bytes.items()]
        if len(copies) == 1:
            return (yield from copies[0])
        return all((yield self._env.all_of([self._env.process(each) for each in copies])).values())

    def source_for(self, rank: "Rank", context: Context, other: "Rank | None") -> "Outside | Rank | None":
        """Whichever has more of the context: the `other` rank that it would else come from, or the tier."""
        tier, chain = self._tier(rank), context.chain()
        if not (held := tier.prefix(chain, bool(rank.paging.state_blocks))):
            return other
        if other and other.cache.resumable(chain, other.cache.find(chain)[0]) >= _tokens(self._readable(rank, chain)):
            return other
        tier.touch(held)
        lend, has_more = partial(self._readable, rank), partial(self._has_more, rank)
        return Outside(rank.replica, lend, partial(self._read, rank, chain), has_more)
