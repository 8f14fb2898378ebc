"""The packet core from Python: submit graphs of messages, open their entries, advance the clock."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fabricsim.cores import stop_if_abandoned
from fabricsim.packet.controls import BoundHooks
from fabricsim.packet.core import state
from fabricsim.packet.core.gates import signal_gate
from fabricsim.packet.faults import Faults
from fabricsim.packet.forecast import warn_if_long
from fabricsim.packet.graph import ADDED, NO_GATE, PULLED, MessageGraph, Messages
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.memory import Arena
from fabricsim.packet.native.loader import load_advance
from fabricsim.packet.stalls import describe_stall
from fabricsim.packet.trees import add_tree
from fabricsim.rate_limiter import RateLimiter
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.units import format_decimal_bytes, format_time
from fabricsim.topology.plane import Ints

# Python gets control back this often, for Ctrl-C and progress.
EVENTS_PER_CALL = 2_000_000
PROGRESS_PERIOD_S = 5.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Flight:
    """A submitted graph: its rows in the core, and the core's numbers for its entries and exits."""

    gates: slice
    messages: slice
    followers: slice
    entries: Ints
    exits: Ints


class Engine:
    """One run of one system. Its times are integer picoseconds."""

    def __init__(self, hardware: Hardware, seed: int = 0, is_quiet: bool = False) -> None:
        self.hardware, self._is_quiet = hardware, is_quiet
        self.memory = hardware.new_memory(seed)
        self.core = self.memory.core
        self._hooks = BoundHooks(self.core)
        for number, sizing in enumerate(hardware.sizings):
            if sizing.control:
                self._hooks.bind(sizing.control, self.core.fabrics[number].hooks)
        self.faults = Faults(hardware, self.memory)
        self._advance = load_advance()
        self._arenas = {name: Arena(self.memory, name) for name in ("gates", "messages", "followers")}
        self._events = 0
        self._flights: list[Flight] = []
        # Deals with data that is lost for good, and says whether `advance` should return.
        self.on_loss: Callable[[], bool] | None = None
        self._progress_limiter = RateLimiter(PROGRESS_PERIOD_S)

    @property
    def now_ps(self) -> int:
        return self.core.now_ps

    @property
    def events(self) -> int:
        return self._events

    @property
    def is_idle(self) -> bool:
        """Whether the last `advance` ran out of both events and scheduled faults."""
        return self.core.status == state.DRAINED and self.faults.next_ps == state.NEVER

    def submit(
        self,
        graph: MessageGraph,
        entries: ArrayLike = (),
        exits: ArrayLike = (),
        traffic_class: str = "default",
        job: int = 0,
    ) -> Flight:
        """Load a graph. Each of `entries` also waits for one `signal`; `advance` reports each of `exits`.

        Messages of different jobs never wait behind each other on a connection.
        """
        if graph.trees:
            graph = graph.copy()
            for tree in graph.trees:
                add_tree(graph, tree, self.hardware, self.faults.dead)
        messages, (firsts, seconds) = graph.messages, graph.edges
        entries, exits = np.asarray(entries, dtype=np.int64), np.asarray(exits, dtype=np.int64)
        gates = self._arenas["gates"].take(graph.gate_count)
        rows = self._arenas["messages"].take(len(messages.src))
        followers = self._arenas["followers"].take(len(messages.src) + len(firsts))
        flight = Flight(gates, rows, followers, entries + gates.start, exits + gates.start)
        self._flights.append(flight)
        self._load_messages(messages, flight, traffic_class)
        if job:
            self._load_job(flight, job)
        if not self._is_quiet:
            warn_if_long(self.hardware, messages.size_bytes.sum(dtype=float))

        # A sender serves its destinations in turn, starting after its own rank.
        ahead = np.where(messages.kind == PULLED, messages.src - messages.dst, messages.dst - messages.src)
        turn = np.where(messages.link < 0, ahead % self.core.gpus, 0)
        leaders = np.concatenate([messages.after, firsts])
        order = np.argsort(leaders * self.core.gpus + np.pad(turn, (0, len(firsts))), kind="stable")
        targets = np.concatenate([np.arange(rows.start, rows.stop), ~(seconds + gates.start)])
        self.memory["followers"][followers] = targets[order]
        table = self.memory["gates"][gates]
        table["delay_ps"] = graph.delays_ps
        table["followers"] = counts = np.bincount(leaders, minlength=graph.gate_count)
        table["first_follower"] = followers.start + np.cumsum(counts) - counts
        table["reported"][exits] = 1
        for inputs in (messages.done, messages.sent, seconds, entries):
            table["waiting"] += np.bincount(inputs[inputs != NO_GATE], minlength=graph.gate_count).astype(np.int32)
        if len(self.memory.tables.get("opened", ())) < len(self.memory["gates"]):
            self.memory.allocate("opened", len(self.memory["gates"]))
        self.memory.make_room(per_event=int(counts.max(initial=0)), **self._expected_records(messages))
        for gate in np.flatnonzero(table["waiting"] == 0).tolist():
            table["waiting"][gate] = 1
            self.signal(gates.start + gate, self.now_ps)
        return flight

    def _load_messages(self, messages: Messages, flight: Flight, traffic_class: str) -> None:
        routed = messages.link < 0
        ends = np.concatenate([messages.src[routed], messages.dst[routed]])
        if (messages.src == messages.dst)[routed].any() or ((ends < 0) | (ends >= self.core.gpus)).any():
            raise ValueError("a message must go from one GPU of the system to another")
        networks, crosses = self.hardware.wiring.networks, messages.crosses(self.hardware.topology.domain_gpus)
        fabric = np.where(routed, crosses, messages.link >= networks[0].links.stop).astype(np.intp)
        names = [list(network.fabric.classes) for network in networks]
        classes = [known.index(traffic_class) if traffic_class in known else 0 for known in names]
        table = self.memory["messages"][flight.messages]
        table["src"], table["dst"], table["link"] = messages.src, messages.dst, messages.link
        table["size_bytes"] = table["left_bytes"] = messages.size_bytes
        table["start_ps"] = table["finish_ps"] = -1
        table["fabric"], table["traffic_class"] = fabric, np.array(classes)[fabric]
        for name, gates in (("done_gate", messages.done), ("sent_gate", messages.sent)):
            table[name] = np.where(gates == NO_GATE, 0, gates + flight.gates.start)
        table["added"] = messages.kind == ADDED
        self._load_transactions(messages, table, fabric)

    def _load_job(self, flight: Flight, job: int) -> None:
        memory, pairs = self.memory, (job + 1) * state.ROLES * self.core.gpus**2
        if len(memory["pairs"]) < pairs:
            memory.allocate("pairs", 2 * pairs, keep=len(memory["pairs"]))
        memory.add_table("connection_pool", "jobs")
        self.messages(flight)["job"], self.core.has_jobs = job, 1

    def _load_transactions(self, messages: Messages, table: NDArray[Any], fabric: Ints) -> None:
        """A message is under the lower of its endpoint's limit and its kernel's, if anything answers it."""
        memory, pulled = self.memory, messages.kind == PULLED
        table["pulled"], table["issue_ps"] = pulled, messages.issue_ps
        for number, network in enumerate(self.hardware.wiring.networks):
            own, spec = (fabric == number) & (messages.link < 0), network.fabric
            if (own & (pulled | (messages.issue_ps > 0))).any():
                self.core.fabrics[number].transacts = 1
            if spec.endpoint.outstanding_bytes:
                table["limit_bytes"][own & (pulled | spec.answers_stores)] = spec.endpoint.outstanding_bytes
        kernels = np.flatnonzero(pulled & (messages.in_flight_bytes > 0))
        limits_bytes, kernels_bytes = table["limit_bytes"][kernels], messages.in_flight_bytes[kernels]
        table["limit_bytes"][kernels] = np.minimum(np.where(limits_bytes, limits_bytes, kernels_bytes), kernels_bytes)
        if table["limit_bytes"].any():
            self.core.limited = 1
            memory.add_table("connection_pool", "grants")
        if messages.issue_ps.any():
            self.core.timed = 1
            memory.add_table("piece_pool", "issues")

    def _expected_records(self, messages: Messages) -> dict[str, int]:
        """A first large graph sizes the pools in one step, since doubling would briefly hold them twice."""
        if self.core.connection_pool.used > 1:
            return {}
        fabric = self.hardware.sizings[0].fabric
        links = fabric.planes * fabric.gpu_ports
        pieces = int(np.minimum(links, messages.size_bytes // fabric.stripe_bytes + 1).sum())
        pieces = min(pieces, self.core.gpus**2 * links)
        return {"connection_pool": pieces, "piece_pool": pieces, "packet_pool": pieces // 4, "sent_pool": pieces // 4}

    def signal(self, entry: int, time_ps: int) -> None:
        """Give one of a flight's entries its input at `time_ps`, which is now or later."""
        if self.core.needs_room:
            self.memory.make_room()
        signal_gate(self.core, entry, max(time_ps, self.now_ps))

    def advance(self, until_ps: int = state.NEVER) -> list[int]:
        """Run to `until_ps`, or to the first instant at which exits open, and return those.

        With no limit, an empty list means that nothing more can happen. Raises SimulationError
        when data is lost for good, unless `on_loss` deals with it.
        """
        core = self.core
        core.opened_count = 0
        while True:
            core.until_ps = self.now_ps if core.opened_count else min(until_ps, self.faults.next_ps - 1)
            self._run()
            if core.status == state.AT_LIMIT:
                return []
            if core.status == state.LINK_FAILED:
                self.faults.fail_link(core.culprit)
            elif core.status in (state.REACHED, state.DRAINED):
                if core.opened_count:
                    return list(self.memory["opened"][: core.opened_count].tolist())
                if self.faults.next_ps > min(until_ps, state.NEVER - 1):
                    core.now_ps = self.now_ps if until_ps == state.NEVER else max(self.now_ps, until_ps)
                    return []
                core.now_ps = max(self.now_ps, self.faults.next_ps)
                self.faults.apply_next()
            if core.status in (state.DATA_LOST, state.GAVE_UP):
                if not self.on_loss:
                    raise self.stall()
                if self.on_loss():
                    return list(self.memory["opened"][: core.opened_count].tolist())

    def _run(self, most_events: float = math.inf) -> None:
        core = self.core
        while True:
            core.event_budget = EVENTS_PER_CALL
            self._advance(core)
            self._events += EVENTS_PER_CALL - core.event_budget
            if self._hooks.failure:
                raise self._hooks.failure
            if core.status != state.PAUSED or self._events > most_events:
                return
            self.memory.make_room()
            stop_if_abandoned()
            if not self._is_quiet and self._progress_limiter.due():
                done, started = (format_decimal_bytes(size, 3) for size in (core.delivered_bytes, core.payload_bytes))
                log.info("simulated %s: %s delivered of %s started", format_time(core.now_ps, 3), done, started)

    def settle(self) -> None:
        """After the last exit, let the remaining ACKs and credits land, so that the counters are whole.

        Timeouts that keep their own ACKs from getting through would go on for ever, so this has a limit.
        """
        self.core.until_ps = state.NEVER - 1
        self._run(2 * self._events + EVENTS_PER_CALL)

    def messages(self, flight: Flight) -> NDArray[Any]:
        """The flight's messages in the order sent, with `start_ps` and `finish_ps` (-1: not yet)."""
        return self.memory["messages"][flight.messages]

    def release(self, flight: Flight) -> None:
        """Free the rows of a flight whose exits have opened. One with work still under way keeps them."""
        gates = self.memory["gates"][flight.gates]
        pending = gates["waiting"].any() or (gates["ready_ps"] + gates["delay_ps"] > self.now_ps).any()
        if not pending and (self.messages(flight)["finish_ps"] >= 0).all():
            self._flights.remove(flight)
            for name, arena in self._arenas.items():
                arena.give_back(getattr(flight, name))

    def cancel(self, flight: Flight) -> None:
        """Start no more of it. What is already queued is still sent, so its rows are never freed."""
        if flight in self._flights:
            self._flights.remove(flight)
            self.messages(flight)["done_gate"] = state.CANCELLED

    def flight_of(self, message: int) -> Flight | None:
        """None if it has been cancelled."""
        return next((each for each in self._flights if each.messages.start <= message < each.messages.stop), None)

    def unfinished_messages(self) -> Ints:
        found = [np.zeros(0, dtype=np.int64)]
        for flight in self._flights:
            table = self.messages(flight)
            found.append(flight.messages.start + np.flatnonzero((table["start_ps"] >= 0) & (table["finish_ps"] < 0)))
        return np.concatenate(found)

    def stall(self) -> SimulationError:
        return SimulationError(describe_stall(self.hardware, self.memory, self.unfinished_messages()))
