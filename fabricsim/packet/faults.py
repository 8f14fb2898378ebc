"""The fault schedule: links change at once, and routes follow after the detection delay."""

import heapq
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from fabricsim.packet.core import retry, state
from fabricsim.packet.core.events import schedule
from fabricsim.packet.core.striping import park
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.memory import Memory
from fabricsim.spec.topology import Fault
from fabricsim.spec.units import PS_PER_S, format_time
from fabricsim.topology.plane import Ints


class Faults:
    def __init__(self, hardware: Hardware, memory: Memory) -> None:
        self._hardware, self._memory = hardware, memory
        self._agenda: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._faults: list[tuple[Fault, Ints]] = []
        self._active: set[int] = set()
        self._detected: set[int] = set()
        self._healthy_ps_per_byte = memory["links"]["ps_per_byte"].copy()
        self.dead = np.zeros(hardware.wiring.links, dtype=bool)
        self.warnings: list[str] = []
        for number, (fault, links) in enumerate(hardware.faults):
            self.add(fault, links, fault.at_ps, number in hardware.steered)

    @property
    def next_ps(self) -> int:
        return self._agenda[0][0] if self._agenda else state.NEVER

    def apply_next(self) -> None:
        heapq.heappop(self._agenda)[2]()

    def add(self, fault: Fault, links: Ints, at_ps: int, steered: bool = False) -> None:
        """Schedule `fault` on these directed links."""
        number = len(self._faults)
        self._faults.append((fault, links))
        if fault.kind == "corrupt":
            self._at(at_ps, partial(self.corrupt, links, fault.skip_frames))
            return
        # An outage shorter than the detection delay is never noticed.
        noticed = (steered or fault.kind == "down") and (fault.duration_ps or state.NEVER) > fault.detection_ps
        for time_ps in [at_ps, at_ps + fault.duration_ps] if fault.duration_ps else [at_ps]:
            self._at(time_ps, partial(self._toggle, number))
            if noticed:
                self._at(time_ps + fault.detection_ps, partial(self._detect, number))

    def corrupt(self, links: Ints, skip_frames: int) -> None:
        """Damage one frame on each link, after letting `skip_frames` pass."""
        self._memory["errors"]["forced_in"][links] = skip_frames + 1
        self._hardware.make_lossy(self._memory, links)

    def fail_link(self, link: int) -> None:
        """A link reached its retry limit. Unless it is in an outage or has only lost its lock, it stays down."""
        core = self._memory.core
        if not core.links[link].down:
            both = np.array([link, core.links[link].reverse])
            errors = self._memory["errors"][both]
            unlocked = errors[(errors["lock_period_ps"] > 0) & (errors["unlocked_ps"] <= core.now_ps)]
            left_ps = int((unlocked["unlocked_ps"] + unlocked["relock_ps"] - core.now_ps).max(initial=0))
            if not left_ps:
                name = self._hardware.wiring.link_name(link)
                self.warnings.append(f"{name} reached its retry limit at {format_time(core.now_ps)} and went down")
            self.add(Fault(plane=0).model_copy(update={"duration_ps": left_ps or None}), both, core.now_ps)
        self._flush(np.array([link]))

    def _at(self, time_ps: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (time_ps, next(self._order), action))

    def _toggle(self, number: int) -> None:
        """A fault starts or ends: work out its links' state again from all the faults in force."""
        self._active ^= {number}
        links, stats = self._memory["links"], self._memory["stats"]
        changed = self._faults[number][1]
        stats["busy_ps"] += ((links["wire_bytes"] - stats["busy_wire_bytes"]) * links["ps_per_byte"]).astype(int)
        stats["busy_wire_bytes"] = links["wire_bytes"]
        links["down"][changed] = 0
        links["ps_per_byte"][changed] = self._healthy_ps_per_byte[changed]
        self._hardware.load_errors(self._memory, changed)
        for fault, struck in (self._faults[active] for active in sorted(self._active)):
            both = np.intersect1d(changed, struck)
            if fault.kind == "down":
                links["down"][both] = 1
            elif fault.rate_Bps:
                links["ps_per_byte"][both] = PS_PER_S / fault.rate_Bps
            else:
                self._hardware.load_errors(self._memory, both, fault)
        self._hardware.make_lossy(self._memory, changed)

    def _detect(self, number: int) -> None:
        self._detected ^= {number}
        self._memory.core.rerouted = 1
        self.dead[:] = False
        for detected in self._detected:
            self.dead[self._faults[detected][1]] = True
        self._hardware.load_routes(self._memory, self.dead)
        self._memory["avoided"][: len(self.dead)] = self.dead
        if number not in self._detected:
            self._recall_unsent()
        changed = self._faults[number][1]
        self._flush(changed[self.dead[changed] & (self._memory["links"]["down"][changed] != 0)])
        core, parked = self._memory.core, 0
        piece = core.parked.head
        while piece:
            piece, parked = core.pieces[piece].next, parked + 1
        schedule(core, core.now_ps, state.REROUTE, 1, parked)

    def _recall_unsent(self) -> None:
        """Links have returned, so the bytes still to be sent are striped over the links again.

        Each piece keeps a train, whose last packet asks for its connection's ACK. Loads stay where they are.
        """
        memory = self._memory
        pieces = memory["pieces"][: memory.core.piece_pool.used]
        numbers = np.maximum(pieces["message"], ~pieces["message"])
        messages, formats = memory["messages"], memory["fabrics"]["format"]
        kept_bytes = (formats["payload_bytes"] * formats["train_packets"])[messages["fabric"][numbers]]
        pushed = (numbers > 0) & (messages["link"][numbers] < 0) & (messages["pulled"][numbers] == 0)
        spare_bytes = np.where(pushed, np.maximum(0, pieces["left_bytes"] - kept_bytes), 0)
        pieces["left_bytes"] -= spare_bytes
        recalled_bytes = np.bincount(numbers, spare_bytes).astype(np.int64)
        memory.make_room(piece_pool=int(np.count_nonzero(recalled_bytes)))
        for message in np.flatnonzero(recalled_bytes).tolist():
            park(memory.core, message, int(recalled_bytes[message]))

    def _flush(self, links: Ints) -> None:
        core = self._memory.core
        for link in links.tolist():
            if core.fabrics[core.links[link].fabric].link_retry:
                self._memory.make_room(per_event=core.frame_pool.used)
                retry.flush(core, link)
