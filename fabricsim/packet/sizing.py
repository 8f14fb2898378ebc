"""A network's protocol parameters for the core, with defaults that follow from its links.

A value too small for line rate draws a warning with the bytes needed; one that cannot work is refused.
"""

import math

import numpy as np

from fabricsim.packet.core import state
from fabricsim.packet.core.framing import packet_wire_bytes, round_up
from fabricsim.packet.core.pfc import PAUSE_FRAME_BYTES
from fabricsim.packet.fec import frame_loss
from fabricsim.packet.formats import make_format
from fabricsim.spec.errors import InputError
from fabricsim.spec.fabric import Credit, Dcqcn, Nscc, Pfc, Reliable, Selective
from fabricsim.spec.scenario import System
from fabricsim.spec.units import PS_PER_S, format_time
from fabricsim.topology.wiring import Network

DEFAULT_BUFFER_BYTES = 64 * 10**6
UNLIMITED_WINDOW_BYTES = 2**30
# A train is lost whole, so it is kept short enough for that to be this rare.
MAX_TRAIN_LOSS = 1e-3

_FLOW_CONTROL = {"none": state.NO_FLOW_CONTROL, "credit": state.CREDITS, "pfc": state.PFC}
_TRANSPORT = {"none": state.NO_TRANSPORT, "go-back-n": state.GO_BACK_N, "selective": state.SELECTIVE}
_ROUTING = {"ecmp": state.ECMP, "spray": state.SPRAY, "adaptive": state.ADAPTIVE}


class Sizing:
    """`fabric` is the core's record; `buffer_bytes` is per node and `credit_bytes` per link of a plane."""

    def __init__(self, system: System, network: Network, layers: int) -> None:
        self._system, self._network, self._spec = system, network, network.fabric
        self.warnings: list[str] = []
        # Each default that was worked out, by its key in the file.
        self.defaults: dict[str, int] = {}
        plane, spec = network.plane, network.fabric
        self._rate_Bps = float(plane.rate_Bps.max(initial=spec.link.rate_Bps))
        self._latency_ps = int(plane.latency_ps.max(initial=0))

        fabric = self.fabric = state.Fabric()
        fabric.planes, fabric.first_node, fabric.first_link = (network.planes, network.first_node, network.first_link)
        fabric.plane_nodes, fabric.plane_links = plane.nodes, plane.links
        fabric.gpu_ports = int(plane.degree[: plane.gpus].max())
        fabric.classes, fabric.layers = len(spec.classes), layers
        fabric.flow_control = _FLOW_CONTROL[spec.flow_control.kind]
        fabric.transport = _TRANSPORT[spec.transport.kind]
        fabric.routing = _ROUTING[spec.routing]
        fabric.in_order = spec.routing == "ecmp" or not network.routes.has_alternatives
        fabric.cut_through = spec.switch.forwarding == "cut-through"
        fabric.endpoint_ps = spec.endpoint.latency_ps
        fabric.line_Bps = spec.link.rate_Bps
        fabric.ecn_min_bytes = fabric.trim_above_bytes = fabric.timeout_ps = state.NEVER
        fabric.window_bytes = UNLIMITED_WINDOW_BYTES
        self._size_packets()
        self._size_link_retry()
        self._size_buffers()
        fabric.round_trip_ps = self._path_ps(fabric.train_wire_bytes) + self._path_ps(fabric.ack_bytes)
        if isinstance(spec.transport, Reliable):
            self._size_transport(spec.transport)

    def _error(self, key: str, message: str) -> InputError:
        return self._system.document.error(f"{self._network.name}.{key}", message)

    def _warn(self, key: str, message: str) -> None:
        self.warnings.append(f"{self._network.name}.{key}: {message}")

    def _given_or(self, key: str, given: int | None, default: float) -> int:
        if given is None:
            given = self.defaults[key] = math.ceil(default)
        return given

    def _bytes_in(self, time_ps: float) -> int:
        return math.ceil(self._rate_Bps * time_ps / PS_PER_S)

    def _time_ps(self, size_bytes: float) -> int:
        slowest_Bps = float(self._network.plane.rate_Bps.min(initial=self._rate_Bps))
        return math.ceil(size_bytes * PS_PER_S / slowest_Bps)

    def _path_ps(self, wire_bytes: int) -> int:
        """One packet along the longest idle route, between the two ports."""
        serialisations = 1 if self.fabric.cut_through else max(1, len(self._network.longest_path))
        idle_ps = self._network.idle_latency_ps - 2 * self.fabric.endpoint_ps
        return idle_ps + serialisations * self._time_ps(wire_bytes)

    def _size_packets(self) -> None:
        spec, fabric = self._spec, self.fabric
        format = fabric.format = make_format(spec.framing, spec.endpoint)
        fabric.signal_bytes = spec.framing.signal_bytes
        fabric.ack_bytes = spec.framing.ack_bytes or max(1, spec.framing.min_wire_bytes, format.overhead_bytes)
        fabric.cell_bytes = spec.flow_control.cell_bytes if isinstance(spec.flow_control, Credit) else 1
        fabric.packet_cost_bytes = round_up(format.wire_bytes, fabric.cell_bytes)
        fabric.stripe_bytes = round_up(spec.endpoint.stripe_bytes or 1, format.payload_bytes)
        fabric.train_packets = self._train_packets()
        fabric.train_wire_bytes = fabric.train_packets * format.wire_bytes
        fabric.train_cost_bytes = fabric.train_packets * fabric.packet_cost_bytes
        first_bytes = packet_wire_bytes(format, format.payload_bytes, True)
        fabric.largest_bytes = max(fabric.train_wire_bytes, first_bytes, fabric.ack_bytes)
        fabric.largest_cost_bytes = max(fabric.train_cost_bytes, round_up(first_bytes, fabric.cell_bytes))

    def _train_packets(self) -> int:
        """Trains stay small against every limit that single packets would feel."""
        spec, fabric = self._spec, self.fabric
        limits = [spec.link_retry.buffer_bytes if spec.link_retry.enabled else None]
        limits += [getattr(spec.flow_control, key, None) for key in ("credits_bytes", "xoff_bytes", "headroom_bytes")]
        limits.append(getattr(spec.transport, "window_bytes", None))
        if spec.switch.buffer_bytes:
            ports = max(1, int(self._network.plane.degree.max()))
            limits.append(spec.switch.buffer_bytes // (ports * fabric.classes * fabric.layers))
        packets = [min(4096, spec.endpoint.train_bytes // fabric.format.payload_bytes)]
        packets += [limit // (16 * fabric.packet_cost_bytes) for limit in limits if limit is not None]
        faults = [fault for fault in self._system.topology.faults if fault.network == self._network.name]
        loss = max(frame_loss(spec.link, fabric.format.wire_bytes, errors) for errors in [spec.link, *faults])
        return max(1, min(*packets, int(MAX_TRAIN_LOSS / max(loss, 1e-9))))

    def _check_size(self, key: str, size_bytes: int, least_bytes: int, line_rate_bytes: int) -> None:
        if size_bytes < least_bytes:
            fix = f"give at least {least_bytes} B, or {line_rate_bytes} B for line rate"
            raise self._error(key, f"{size_bytes} B cannot hold one packet; {fix}")
        if size_bytes < line_rate_bytes:
            self._warn(key, f"{size_bytes} B is too small for line rate, which needs {line_rate_bytes} B")

    def _size_link_retry(self) -> None:
        retry, fabric = self._spec.link_retry, self.fabric
        if not retry.enabled:
            return
        fabric.link_retry = 1
        fabric.max_replays = retry.max_replays
        fabric.link_ack_spacing_bytes = retry.ack_spacing_bytes
        needed_bytes = self._bytes_in(2 * self._latency_ps) + 2 * fabric.largest_bytes + fabric.signal_bytes
        fabric.replay_bytes = self._given_or("link_retry.buffer", retry.buffer_bytes, 2 * needed_bytes)
        self._check_size("link_retry.buffer", fabric.replay_bytes, fabric.largest_bytes, needed_bytes)
        fabric.replay_can_fill = fabric.replay_bytes < 2 * needed_bytes
        answer_ps = 2 * self._latency_ps + self._time_ps(fabric.largest_bytes + fabric.signal_bytes)
        fabric.replay_timer_ps = self._given_or("link_retry.timer", retry.timer_ps, 3 * answer_ps)
        if fabric.replay_timer_ps < answer_ps:
            raise self._error(
                "link_retry.timer", f"runs out before an ACK can return; give {format_time(answer_ps)} or more"
            )

    def _size_buffers(self) -> None:
        """Every virtual channel into a switch gets an equal share of its buffer."""
        spec, fabric, plane = self._spec, self.fabric, self._network.plane
        control = spec.flow_control
        loop_bytes = self._bytes_in(2 * self._latency_ps + spec.switch.latency_ps) + 3 * fabric.largest_bytes
        if isinstance(control, Credit):
            loop_bytes = math.ceil(loop_bytes * fabric.packet_cost_bytes / fabric.format.wire_bytes)
            wanted_bytes = control.credits_bytes or 2 * (loop_bytes + control.return_spacing_bytes)
        elif isinstance(control, Pfc):
            # Frames kept for replay still arrive after a pause.
            loop_bytes += self._bytes_in(control.reaction_ps) + PAUSE_FRAME_BYTES + fabric.replay_bytes
            wanted_bytes = (control.headroom_bytes or loop_bytes) + (control.xoff_bytes or 2 * loop_bytes)
        else:
            wanted_bytes = 2 * loop_bytes
        vcs = np.maximum(1, plane.degree) * fabric.classes * fabric.layers
        self._vcs = int(vcs[plane.forwards].max(initial=1))
        default_bytes = max(DEFAULT_BUFFER_BYTES, wanted_bytes * self._vcs)
        self.switch_buffer_bytes = self._given_or("switch.buffer", spec.switch.buffer_bytes, default_bytes)
        self.buffer_bytes = np.where(plane.forwards, self.switch_buffer_bytes, wanted_bytes * vcs)
        share_bytes = (self.buffer_bytes // vcs)[plane.head]
        self.credit_bytes = share_bytes
        if isinstance(control, Credit):
            self._size_credits(control, loop_bytes)
        elif isinstance(control, Pfc):
            self._size_pfc(control, loop_bytes)
        else:
            self._check_size("switch.buffer", self.switch_buffer_bytes, fabric.largest_bytes, 0)

    def _size_credits(self, control: Credit, loop_bytes: int) -> None:
        fabric, vcs = self.fabric, self._vcs
        needed_bytes = loop_bytes + control.return_spacing_bytes
        fabric.credit_spacing_bytes = control.return_spacing_bytes
        if control.credits_bytes is None:
            self.defaults["flow_control.credits"] = self.switch_buffer_bytes // vcs
            self._check_size(
                "switch.buffer", self.switch_buffer_bytes, fabric.largest_cost_bytes * vcs, needed_bytes * vcs
            )
            return
        self._check_size("flow_control.credits", control.credits_bytes, fabric.largest_cost_bytes, needed_bytes)
        if control.credits_bytes * vcs > self.switch_buffer_bytes:
            fix = f"give switch.buffer {control.credits_bytes * vcs} B, or lower this"
            raise self._error("flow_control.credits", f"promise more than the switch's buffer holds; {fix}")
        self.credit_bytes = np.full_like(self.credit_bytes, control.credits_bytes)

    def _size_pfc(self, control: Pfc, loop_bytes: int) -> None:
        fabric, vcs, buffer_bytes = self.fabric, self._vcs, self.switch_buffer_bytes
        fabric.pause_reaction_ps = control.reaction_ps
        headroom_bytes = self._given_or("flow_control.headroom", control.headroom_bytes, loop_bytes)
        fabric.headroom_bytes = control.headroom_bytes or state.NEVER // 2
        if headroom_bytes < loop_bytes:
            self._warn("flow_control.headroom", f"{headroom_bytes} B may drop packets; lossless needs {loop_bytes} B")
        least_xoff_bytes = control.xoff_bytes or fabric.largest_bytes
        lossless_bytes = (least_xoff_bytes + headroom_bytes) * vcs
        if buffer_bytes < lossless_bytes:
            self._check_size("switch.buffer", buffer_bytes, fabric.largest_bytes, 0)
            message = f"{buffer_bytes} B lacks the PFC headroom and may drop packets; lossless needs {lossless_bytes} B"
            self._warn("switch.buffer", message)
        elif control.xoff_bytes is None:
            self._check_size("switch.buffer", buffer_bytes, 0, (loop_bytes + headroom_bytes) * vcs)
        xoff_bytes = self._given_or(
            "flow_control.xoff", control.xoff_bytes, max(least_xoff_bytes, buffer_bytes // vcs - headroom_bytes)
        )
        xon_bytes = self._given_or("flow_control.xon", control.xon_bytes, max(0, xoff_bytes - 2 * fabric.largest_bytes))
        if xon_bytes >= xoff_bytes:
            raise self._error("flow_control.xon", f"must be below xoff, which is {xoff_bytes} B")
        fabric.xon_gap_bytes = xoff_bytes - xon_bytes
        spare_bytes = np.maximum(least_xoff_bytes, self.credit_bytes - headroom_bytes)
        self.credit_bytes = np.minimum(spare_bytes, control.xoff_bytes or state.NEVER)

    def _size_transport(self, transport: Reliable) -> None:
        fabric = self.fabric
        train_bytes = fabric.train_packets * fabric.format.payload_bytes
        fabric.ack_every = min(30_000, max(1, transport.ack_spacing_bytes // train_bytes))
        fabric.max_retries = transport.max_retries
        switches = max(1, len(self._network.longest_path) - 1)
        full_queues_ps = switches * self._time_ps(self.switch_buffer_bytes)
        default_ps = min(10 * PS_PER_S, full_queues_ps) + 4 * fabric.round_trip_ps
        fabric.timeout_ps = self._given_or("transport.timeout", transport.timeout_ps, default_ps)
        if fabric.timeout_ps < fabric.round_trip_ps:
            least = format_time(fabric.round_trip_ps)
            raise self._error("transport.timeout", f"runs out before an ACK can return; give {least} or more")
        bdp_bytes = math.ceil(fabric.line_Bps * fabric.round_trip_ps / PS_PER_S)
        needed_bytes = bdp_bytes + (fabric.ack_every + 1) * train_bytes
        control = transport.congestion_control
        window_bytes = max(1.5 * bdp_bytes, needed_bytes) if isinstance(control, Nscc) else state.NEVER
        fabric.window_bytes = self._given_or(
            "transport.window", transport.window_bytes, min(window_bytes, UNLIMITED_WINDOW_BYTES)
        )
        self._check_size("transport.window", fabric.window_bytes, 0, min(needed_bytes, UNLIMITED_WINDOW_BYTES))
        if isinstance(transport, Selective):
            fabric.trimming = transport.trimming
            fabric.trim_above_bytes = transport.trim_above_bytes or state.NEVER
        elif not fabric.in_order:
            self._warn("routing", "reorders packets, which go-back-n takes for loss; use ecmp or a selective transport")
        if isinstance(control, Dcqcn):
            self._size_ecn(control, 150_000, 1_500_000)
            self._size_dcqcn(control)
        elif isinstance(control, Nscc):
            self._size_ecn(control, 0.2 * bdp_bytes, 0.8 * bdp_bytes)
            fabric.congestion_control = state.NSCC
            fabric.target_delay_ps = self._given_or(
                "transport.congestion_control.target_delay",
                control.target_delay_ps,
                fabric.round_trip_ps * (0.75 if fabric.trimming else 1),
            )

    def _size_ecn(self, control: Dcqcn | Nscc, low_bytes: float, high_bytes: float) -> None:
        fabric, key = self.fabric, "transport.congestion_control."
        fabric.ecn_min_bytes = self._given_or(key + "ecn_min", control.ecn_min_bytes, low_bytes)
        fabric.ecn_max_bytes = self._given_or(
            key + "ecn_max", control.ecn_max_bytes, max(high_bytes, fabric.ecn_min_bytes + 1)
        )
        fabric.ecn_probability = control.ecn_probability
        if fabric.ecn_max_bytes <= fabric.ecn_min_bytes:
            raise self._error(key + "ecn_max", f"must be above ecn_min, which is {fabric.ecn_min_bytes} B")

    def _size_dcqcn(self, control: Dcqcn) -> None:
        fabric = self.fabric
        fabric.congestion_control = state.DCQCN
        fabric.gain = control.gain
        fabric.alpha_period_ps = control.alpha_period_ps
        fabric.cut_period_ps = control.cut_period_ps
        fabric.increase_period_ps = control.increase_period_ps
        fabric.fast_recovery_rounds = control.fast_recovery_rounds
        # 5 and 50 Mb/s for each 25 Gb/s of the link, as in the HPCC paper's DCQCN.
        fabric.additive_increase_Bps = control.additive_increase_Bps or fabric.line_Bps / 5000
        fabric.hyper_increase_Bps = control.hyper_increase_Bps or fabric.line_Bps / 500
        fabric.min_rate_Bps = min(control.min_rate_Bps, fabric.line_Bps)
