"""The sizes of packets and trains, and the endpoint's limits."""

import math

from fabricsim.packet.core.framing import packet_wire_bytes, round_up
from fabricsim.packet.core.state import Format
from fabricsim.packet.formats import make_formats
from fabricsim.packet.link_errors import worst_frame_loss
from fabricsim.packet.sizing.base import SizingBase
from fabricsim.spec.fabric import Credit
from fabricsim.spec.units import PS_PER_S, format_bytes, format_decimal_bytes, format_time

# A train is lost whole, so it is kept short enough for that to be this rare.
MAX_TRAIN_LOSS = 1e-3
# A packet holds the size of its train's frames in 16 bits.
MAX_TRAIN_FRAME_BYTES = 2**15 - 1


def _train_packets(sizing: SizingBase, payload_bytes: int, wire_bytes: int) -> int:
    """Trains stay small against every limit that single packets would feel."""
    spec, fabric = sizing.spec, sizing.fabric
    counted = (
        spec.endpoint.packet_time_ps or spec.endpoint.receive_time_ps or getattr(spec.transport, "window_packets", None)
    )
    if counted or wire_bytes > MAX_TRAIN_FRAME_BYTES:
        return 1
    limits = [spec.link_retry.buffer_bytes if spec.link_retry.enabled else None]
    limits += [getattr(spec.flow_control, key, None) for key in ("credits_bytes", "xoff_bytes", "headroom_bytes")]
    limits.append(getattr(spec.transport, "window_bytes", None))
    if spec.switch.buffer_bytes:
        ports = max(1, int(sizing.network.plane.degree.max()))
        limits.append(spec.switch.buffer_bytes // (ports * fabric.classes * fabric.layers))
    packets = [min(4096, spec.endpoint.train_bytes // payload_bytes)]
    packets += [limit // (16 * round_up(wire_bytes, fabric.cell_bytes)) for limit in limits if limit is not None]
    loss = worst_frame_loss(sizing.network, wire_bytes, sizing.system.topology.faults)
    return max(1, min(*packets, int(MAX_TRAIN_LOSS / max(loss, 1e-9))))


def _size_trains(sizing: SizingBase, format: Format, packets: int) -> None:
    format.cost_bytes = round_up(format.wire_bytes, sizing.fabric.cell_bytes)
    format.train_packets = packets
    format.train_wire_bytes, format.train_cost_bytes = packets * format.wire_bytes, packets * format.cost_bytes


def size_packets(sizing: SizingBase) -> None:
    spec, fabric = sizing.spec, sizing.fabric
    framing, formats = spec.framing, make_formats(spec.framing, spec.endpoint)
    store = formats.store
    fabric.signal_bytes = framing.signal_bytes
    fabric.ack_bytes = framing.ack_bytes or max(1, framing.min_wire_bytes, store.overhead_bytes)
    # Selective repeat reads order from its ACKs, so they cannot wait.
    fabric.ack_wait_ps = framing.ack_wait_ps if spec.transport.kind == "go-back-n" else 0
    fabric.cell_bytes = spec.flow_control.cell_bytes if isinstance(spec.flow_control, Credit) else 1
    # Stores spread over the ports by address, whatever a frame could hold.
    stripe_bytes = spec.endpoint.stripe_bytes
    unit_bytes = store.command_data_bytes if spec.endpoint.access == "store" else store.payload_bytes
    cuts_packets = stripe_bytes and stripe_bytes < unit_bytes and spec.endpoint.access == "dma" and store.commands == 1
    fabric.stripe_bytes = round_up(stripe_bytes or 1, 1 if cuts_packets else unit_bytes)
    packets = _train_packets(sizing, store.payload_bytes, max(each.wire_bytes for each in formats))
    for format in formats:
        _size_trains(sizing, format, packets)
    fabric.format, fabric.request, fabric.load_data, fabric.response = formats
    first_bytes = packet_wire_bytes(store, store.payload_bytes, True)
    fabric.largest_bytes = max(first_bytes, fabric.ack_bytes, *(each.train_wire_bytes for each in formats))
    first_cost_bytes = round_up(first_bytes, fabric.cell_bytes)
    fabric.largest_cost_bytes = max(first_cost_bytes, *(each.train_cost_bytes for each in formats))
    fabric.grain_bytes = packets * store.payload_bytes
    if store.commands > 1:
        alone_bytes = max(packet_wire_bytes(each, store.command_data_bytes, False) for each in formats)
        stores = min(
            1 if spec.endpoint.pack_wait_ps else _train_packets(sizing, store.command_data_bytes, alone_bytes),
            fabric.largest_bytes // alone_bytes,
            fabric.largest_cost_bytes // round_up(alone_bytes, fabric.cell_bytes),
        )
        fabric.grain_bytes = max(1, stores) * store.command_data_bytes


def _ps_per_byte(rate_Bps: float | None) -> float:
    return PS_PER_S / rate_Bps if rate_Bps else 0.0


def size_endpoint(sizing: SizingBase) -> int:
    """Returns the bytes that a GPU must have outstanding for line rate."""
    spec, fabric, network = sizing.spec, sizing.fabric, sizing.network
    endpoint, store, plane = spec.endpoint, fabric.format, network.plane
    fabric.packet_ps, fabric.receive_ps = endpoint.packet_time_ps, endpoint.receive_time_ps
    fabric.pack_wait_ps = endpoint.pack_wait_ps if store.commands > 1 else 0
    fabric.staging_ps_per_byte = _ps_per_byte(endpoint.staging_rate_Bps)
    fabric.drain_ps_per_byte = _ps_per_byte(endpoint.drain_rate_Bps)
    fabric.adder_ps_per_byte = _ps_per_byte(spec.switch.reduction_rate_Bps)
    fabric.responds = spec.framing.response_bytes > 0
    fabric.ack_answers = spec.answers_stores and not fabric.responds
    fabric.outstanding_bytes = endpoint.outstanding_bytes or 0
    is_limited = bool(fabric.outstanding_bytes) and spec.answers_stores
    fabric.transacts = store.commands > 1 or fabric.responds or is_limited or getattr(spec.transport, "probe", False)
    differs = plane.rate_Bps != plane.rate_Bps[plane.first_link[plane.tail]]
    fabric.unequal_links = bool(differs[plane.tail < plane.gpus].any())

    payload_Bps = network.gpu_bandwidth_Bps * store.payload_bytes / store.wire_bytes
    fabric.path_bytes = math.ceil(payload_Bps * 2 * network.idle_latency_ps / PS_PER_S)
    round_trip_ps = sizing.path_ps(fabric.request.train_wire_bytes) + sizing.path_ps(fabric.largest_bytes)
    round_trip_ps += 4 * fabric.endpoint_ps + 2 * fabric.pack_wait_ps + fabric.ack_answers * fabric.ack_wait_ps
    # Each link also needs its next train waiting.
    waiting_bytes = fabric.planes * fabric.gpu_ports * store.train_packets * store.payload_bytes
    needed_bytes = math.ceil(payload_Bps * round_trip_ps / PS_PER_S) + waiting_bytes
    if 0 < fabric.outstanding_bytes < store.command_data_bytes:
        sizing.check_size("endpoint.outstanding", fabric.outstanding_bytes, store.command_data_bytes, needed_bytes)
    _warn_of_rates(sizing, payload_Bps)
    return needed_bytes


def _warn_of_rates(sizing: SizingBase, payload_Bps: float) -> None:
    endpoint, frame_ps = sizing.spec.endpoint, sizing.time_ps(sizing.fabric.format.wire_bytes)
    limit = "so the endpoint, not the link, is the limit"
    frame = f"a full packet's {format_time(frame_ps, 3)}"
    if endpoint.packet_time_ps > frame_ps:
        sizing.warn("endpoint.packet_time", f"is longer than {frame}, {limit}")
    elif endpoint.packet_time_ps + endpoint.receive_time_ps > frame_ps:
        sizing.warn(
            "endpoint.receive_time", f"with `packet_time` is longer than {frame}, {limit} when both ways are busy"
        )
    elif sizing.fabric.classes > sizing.fabric.traffic_classes and 3 * endpoint.packet_time_ps > frame_ps:
        sizing.warn(
            "endpoint.packet_time", f"is over a third of {frame}, {limit} once requests, responses and ACKs count"
        )
    if endpoint.drain_rate_Bps and endpoint.drain_rate_Bps < payload_Bps:
        rate = format_decimal_bytes(payload_Bps, 3)
        sizing.warn("endpoint.drain_rate", f"is below the links' {rate}/s, {limit} when all of them are busy")


def outstanding_warning(network: str, limit_bytes: float) -> str:
    """Only what runs can tell whether this limit binds, so its caller decides."""
    limit = f"the endpoint's {format_bytes(limit_bytes)} a round trip, not the link, is the limit"
    return f"{network}.endpoint.outstanding: {limit}; `show` gives the bytes needed for line rate"
