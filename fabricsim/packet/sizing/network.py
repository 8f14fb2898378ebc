"""A network's protocol parameters for the core, with defaults that follow from its links.

A value too small for line rate draws a warning with the bytes needed; one that cannot work is refused.
"""

import math
from typing import Any

import numpy as np

from fabricsim.packet.controls import Control
from fabricsim.packet.core import state
from fabricsim.packet.core.framing import packet_wire_bytes
from fabricsim.packet.core.pfc import PAUSE_FRAME_BYTES
from fabricsim.packet.sizing.base import SizingBase
from fabricsim.packet.sizing.endpoint import size_endpoint, size_packets
from fabricsim.packet.sizing.transport import UNLIMITED_WINDOW_BYTES, size_transport
from fabricsim.spec.errors import InputError
from fabricsim.spec.fabric import DEFAULT_TRAIN_BYTES, ENDLESS_REPLAYS, Credit, Fabric, Pfc, Reliable
from fabricsim.spec.scenario import System
from fabricsim.spec.units import format_time
from fabricsim.topology.wiring import Network

DEFAULT_BUFFER_BYTES = 64 * 10**6
# With no limit, a link that is up and delivers nothing must still end the run.
HOPELESS_REPLAYS = 10**6

_FLOW_CONTROL = {"none": state.NO_FLOW_CONTROL, "credit": state.CREDITS, "pfc": state.PFC}
_TRANSPORT = {"none": state.NO_TRANSPORT, "go-back-n": state.GO_BACK_N, "selective": state.SELECTIVE}
_ROUTING = {"ecmp": state.ECMP, "spray": state.SPRAY, "adaptive": state.ADAPTIVE}


def classes_of(spec: Fabric) -> int:
    """A framing that has requests or responses gives each traffic class a second one, for its answers."""
    return len(spec.classes) * (2 if spec.framing.request_bytes or spec.framing.response_bytes else 1)


def size_network(system: System, network: Network, layers: int) -> "Sizing":
    spec = network.fabric
    try:
        return Sizing(system, network, layers, classes_of(spec))
    except InputError:
        sizing = Sizing(system, network, layers, len(spec.classes))
    sizing.warn("switch.buffer", "has no room for a class of answers, so they share that of their requests")
    return sizing


class Sizing(SizingBase):
    """`buffer_bytes` is per node and `credit_bytes` per link of a plane."""

    def __init__(self, system: System, network: Network, layers: int, classes: int) -> None:
        super().__init__(system, network)
        plane, spec = network.plane, network.fabric
        # How long link retry goes on with a link that is down.
        self.give_up_ps = state.NEVER
        fabric = self.fabric
        fabric.planes, fabric.first_node, fabric.first_link = (network.planes, network.first_node, network.first_link)
        fabric.plane_nodes, fabric.plane_links = plane.nodes, plane.links
        fabric.gpu_ports = int(plane.degree[: plane.gpus].max())
        fabric.classes, fabric.traffic_classes, fabric.layers = classes, len(spec.classes), layers
        fabric.flow_control = _FLOW_CONTROL[spec.flow_control.kind]
        fabric.transport = _TRANSPORT[spec.transport.kind]
        fabric.routing = _ROUTING[spec.routing]
        fabric.in_order = spec.routing == "ecmp" or not network.routes.has_alternatives
        fabric.cut_through = spec.switch.forwarding == "cut-through"
        fabric.endpoint_ps = spec.endpoint.latency_ps
        fabric.line_Bps = spec.link.rate_Bps
        fabric.ecn_min_bytes = fabric.trim_above_bytes = fabric.timeout_ps = state.NEVER
        fabric.window_bytes = UNLIMITED_WINDOW_BYTES
        size_packets(self)
        self._size_link_retry()
        self._size_buffers()
        fabric.round_trip_ps = self.path_ps(fabric.format.train_wire_bytes) + self.path_ps(fabric.ack_bytes)
        fabric.round_trip_ps += fabric.ack_wait_ps
        # The outstanding bytes that line rate needs.
        self.line_rate_bytes = size_endpoint(self)
        # Its congestion control, and that one's `Path` record.
        self.control: Control | None = None
        self.path: Any = None
        if isinstance(spec.transport, Reliable):
            self.control, self.path = size_transport(self, spec.transport)

    def _size_link_retry(self) -> None:
        retry, fabric = self.spec.link_retry, self.fabric
        if not retry.enabled:
            return
        fabric.link_retry = 1
        fabric.replays_while_down = retry.max_replays == ENDLESS_REPLAYS
        fabric.max_replays = HOPELESS_REPLAYS if fabric.replays_while_down else retry.max_replays
        fabric.link_ack_spacing_bytes = retry.ack_spacing_bytes
        needed_bytes = self.bytes_in(2 * self.latency_ps) + 2 * fabric.largest_bytes + fabric.signal_bytes
        fabric.replay_bytes = self.given_or("link_retry.buffer", retry.buffer_bytes, 2 * needed_bytes)
        self.check_size("link_retry.buffer", fabric.replay_bytes, fabric.largest_bytes, needed_bytes)
        fabric.replay_can_fill = fabric.replay_bytes < 2 * needed_bytes
        answer_ps = 2 * self.latency_ps + self.time_ps(fabric.largest_bytes + fabric.signal_bytes)
        # The default does not shrink with trains, which are the simulation's business and not the link's.
        usual_bytes = DEFAULT_TRAIN_BYTES // fabric.format.payload_bytes * fabric.format.wire_bytes
        usual_ps = 2 * self.latency_ps + self.time_ps(usual_bytes + fabric.signal_bytes)
        # A replay waits for its port like any other packet.
        paced_ps = 2 * self.latency_ps + self.spec.endpoint.packet_time_ps
        default_ps = 3 * max(answer_ps, usual_ps, paced_ps)
        fabric.replay_timer_ps = self.given_or("link_retry.timer", retry.timer_ps, default_ps)
        if fabric.replay_timer_ps < answer_ps:
            raise self.error(
                "link_retry.timer", f"runs out before an ACK can return; give {format_time(answer_ps)} or more"
            )
        if not fabric.replays_while_down:
            self.give_up_ps = (retry.max_replays + 1) * fabric.replay_timer_ps

    def _size_buffers(self) -> None:
        """Every virtual channel into a switch gets an equal share of its buffer."""
        spec, fabric, plane = self.spec, self.fabric, self.network.plane
        control = spec.flow_control
        loop_bytes = self.bytes_in(2 * self.latency_ps + spec.switch.latency_ps) + 3 * fabric.largest_bytes
        if isinstance(control, Credit):
            loop_bytes = math.ceil(loop_bytes * fabric.format.cost_bytes / fabric.format.wire_bytes)
            wanted_bytes = control.credits_bytes or 2 * (loop_bytes + control.return_spacing_bytes)
        elif isinstance(control, Pfc):
            # Frames kept for replay still arrive after a pause.
            loop_bytes += self.bytes_in(control.reaction_ps) + PAUSE_FRAME_BYTES + fabric.replay_bytes
            wanted_bytes = (control.headroom_bytes or loop_bytes) + (control.xoff_bytes or 2 * loop_bytes)
        else:
            wanted_bytes = 2 * loop_bytes
        vcs = np.maximum(1, plane.degree) * fabric.classes * fabric.layers
        self._vcs = int(vcs[plane.forwards].max(initial=1))
        default_bytes = max(DEFAULT_BUFFER_BYTES, wanted_bytes * self._vcs)
        self.switch_buffer_bytes = self.given_or("switch.buffer", spec.switch.buffer_bytes, default_bytes)
        self.buffer_bytes = np.where(plane.forwards, self.switch_buffer_bytes, wanted_bytes * vcs)
        share_bytes = (self.buffer_bytes // vcs)[plane.head]
        self.credit_bytes = share_bytes
        if isinstance(control, Credit):
            self._size_credits(control, loop_bytes)
        elif isinstance(control, Pfc):
            self._size_pfc(control, loop_bytes)
        else:
            self.check_size("switch.buffer", self.switch_buffer_bytes, fabric.largest_bytes, 0)

    def _size_credits(self, control: Credit, loop_bytes: int) -> None:
        fabric, vcs = self.fabric, self._vcs
        needed_bytes = loop_bytes + control.return_spacing_bytes
        fabric.credit_spacing_bytes = control.return_spacing_bytes
        formats = fabric.format, fabric.request, fabric.load_data, fabric.response
        least_bytes = min(packet_wire_bytes(each, 0, False) for each in formats if not each.prepaid)
        fabric.cost_per_wire_byte = 1 + fabric.cell_bytes / max(1, least_bytes)
        if control.credits_bytes is None:
            self.defaults["flow_control.credits"] = self.switch_buffer_bytes // vcs
            self.check_size(
                "switch.buffer", self.switch_buffer_bytes, fabric.largest_cost_bytes * vcs, needed_bytes * vcs
            )
            return
        self.check_size("flow_control.credits", control.credits_bytes, fabric.largest_cost_bytes, needed_bytes)
        if control.credits_bytes * vcs > self.switch_buffer_bytes:
            fix = f"give switch.buffer {control.credits_bytes * vcs} B, or lower this"
            raise self.error("flow_control.credits", f"promise more than the switch's buffer holds; {fix}")
        self.credit_bytes = np.full_like(self.credit_bytes, control.credits_bytes)

    def _size_pfc(self, control: Pfc, loop_bytes: int) -> None:
        fabric, vcs, buffer_bytes = self.fabric, self._vcs, self.switch_buffer_bytes
        fabric.pause_reaction_ps = control.reaction_ps
        headroom_bytes = self.given_or("flow_control.headroom", control.headroom_bytes, loop_bytes)
        fabric.headroom_bytes = control.headroom_bytes or state.NEVER // 2
        if headroom_bytes < loop_bytes:
            self.warn("flow_control.headroom", f"{headroom_bytes} B may drop packets; lossless needs {loop_bytes} B")
        least_xoff_bytes = control.xoff_bytes or fabric.largest_bytes
        lossless_bytes = (least_xoff_bytes + headroom_bytes) * vcs
        if buffer_bytes < lossless_bytes:
            self.check_size("switch.buffer", buffer_bytes, fabric.largest_bytes, 0)
            message = f"{buffer_bytes} B lacks the PFC headroom and may drop packets; lossless needs {lossless_bytes} B"
            self.warn("switch.buffer", message)
        elif control.xoff_bytes is None:
            self.check_size("switch.buffer", buffer_bytes, 0, (loop_bytes + headroom_bytes) * vcs)
        xoff_bytes = self.given_or(
            "flow_control.xoff", control.xoff_bytes, max(least_xoff_bytes, buffer_bytes // vcs - headroom_bytes)
        )
        xon_bytes = self.given_or("flow_control.xon", control.xon_bytes, max(0, xoff_bytes - 2 * fabric.largest_bytes))
        if xon_bytes >= xoff_bytes:
            raise self.error("flow_control.xon", f"must be below xoff, which is {xoff_bytes} B")
        fabric.xon_gap_bytes = xoff_bytes - xon_bytes
        spare_bytes = np.maximum(least_xoff_bytes, self.credit_bytes - headroom_bytes)
        self.credit_bytes = np.minimum(spare_bytes, control.xoff_bytes or state.NEVER)
