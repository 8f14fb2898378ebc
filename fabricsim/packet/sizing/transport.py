"""A transport's timeout and window, and its congestion control's thresholds and settings."""

import math
from typing import Any

from fabricsim.packet.controls import Control, built_in, load_control, path_record
from fabricsim.packet.core import state
from fabricsim.packet.sizing.base import SizingBase
from fabricsim.spec.congestion import CustomControl, Dcqcn, Ecn, Nscc
from fabricsim.spec.fabric import Reliable, Selective
from fabricsim.spec.units import PS_PER_S, PS_PER_US, format_time

UNLIMITED_WINDOW_BYTES = 2**30
NOTIFICATION_PERIOD_PS = 4 * PS_PER_US

_CONTROL = "transport.congestion_control."


def size_transport(sizing: SizingBase, transport: Reliable) -> tuple[Control | None, Any]:
    """Returns its congestion control, with that one's `Path` record."""
    fabric = sizing.fabric
    train_bytes = fabric.format.train_packets * fabric.format.payload_bytes
    fabric.ack_every = min(30_000, max(1, transport.ack_spacing_bytes // train_bytes))
    fabric.max_retries, fabric.probes = transport.max_retries, transport.probe
    fabric.window_packets = transport.window_packets or 0
    switches = max(1, len(sizing.network.longest_path) - 1)
    full_queues_ps = switches * sizing.time_ps(sizing.switch_buffer_bytes)
    slow_ps_per_byte = fabric.planes * fabric.drain_ps_per_byte + fabric.adder_ps_per_byte
    full_queues_ps += math.ceil(switches * sizing.switch_buffer_bytes * slow_ps_per_byte)
    default_ps = min(10 * PS_PER_S, full_queues_ps) + 4 * fabric.round_trip_ps
    fabric.timeout_ps = sizing.given_or("transport.timeout", transport.timeout_ps, default_ps)
    if fabric.timeout_ps < fabric.round_trip_ps and not transport.probe:
        least = format_time(fabric.round_trip_ps)
        raise sizing.error("transport.timeout", f"runs out before an ACK can return; give {least} or more")
    bdp_bytes = math.ceil(fabric.line_Bps * fabric.round_trip_ps / PS_PER_S)
    needed_bytes = bdp_bytes + (fabric.ack_every + 1) * train_bytes
    control = transport.congestion_control
    loaded = None
    if isinstance(control, Ecn):
        loaded = load_control(control.code) if isinstance(control, CustomControl) else built_in(control.kind)
    # A control that reads ACKs steers a window, which more than the path holds would only let queues grow.
    window_bytes = max(1.5 * bdp_bytes, needed_bytes) if loaded and "on_ack" in loaded.hooks else state.NEVER
    fabric.window_bytes = sizing.given_or(
        "transport.window", transport.window_bytes, min(window_bytes, UNLIMITED_WINDOW_BYTES)
    )
    sizing.check_size("transport.window", fabric.window_bytes, 0, min(needed_bytes, UNLIMITED_WINDOW_BYTES))
    needed_packets = math.ceil(needed_bytes / fabric.format.payload_bytes)
    if 0 < fabric.window_packets < needed_packets:
        sizing.warn("transport.window_packets", f"is too small for line rate, which needs {needed_packets}")
    if isinstance(transport, Selective):
        fabric.trimming = transport.trimming
        fabric.trim_above_bytes = transport.trim_above_bytes or state.NEVER
    elif not fabric.in_order:
        sizing.warn("routing", "reorders packets, which go-back-n takes for loss; use ecmp or a selective transport")
    if not loaded or not isinstance(control, Ecn):
        return None, None
    fabric.controlled = 1
    thresholds_bytes = (150_000, 1_500_000) if "on_notification" in loaded.hooks else (0.2 * bdp_bytes, 0.8 * bdp_bytes)
    _size_ecn(sizing, control, *thresholds_bytes)
    path = {"line_Bps": fabric.line_Bps, "round_trip_ps": fabric.round_trip_ps}
    path |= {"packet_bytes": fabric.format.payload_bytes, "max_window_bytes": fabric.window_bytes}
    path |= {"notification_period_ps": NOTIFICATION_PERIOD_PS} | loaded.settings | _settings(sizing, control)
    try:
        return loaded, path_record(loaded, path)
    except ValueError as error:
        raise sizing.error(_CONTROL + "settings", str(error)) from None


def _size_ecn(sizing: SizingBase, control: Ecn, low_bytes: float, high_bytes: float) -> None:
    fabric = sizing.fabric
    fabric.ecn_min_bytes = sizing.given_or(_CONTROL + "ecn_min", control.ecn_min_bytes, low_bytes)
    fabric.ecn_max_bytes = sizing.given_or(
        _CONTROL + "ecn_max", control.ecn_max_bytes, max(high_bytes, fabric.ecn_min_bytes + 1)
    )
    fabric.ecn_probability = control.ecn_probability
    if fabric.ecn_max_bytes <= fabric.ecn_min_bytes:
        raise sizing.error(_CONTROL + "ecn_max", f"must be above ecn_min, which is {fabric.ecn_min_bytes} B")


def _settings(sizing: SizingBase, control: Dcqcn | Nscc | CustomControl) -> dict[str, float]:
    fabric = sizing.fabric
    if isinstance(control, CustomControl):
        return control.settings
    if isinstance(control, Nscc):
        default_ps = fabric.round_trip_ps * (0.75 if fabric.trimming else 1)
        return {"target_delay_ps": sizing.given_or(_CONTROL + "target_delay", control.target_delay_ps, default_ps)}
    return {
        "gain": control.gain,
        "alpha_period_ps": control.alpha_period_ps,
        "notification_period_ps": control.cut_period_ps,
        "increase_period_ps": control.increase_period_ps,
        "fast_recovery_rounds": control.fast_recovery_rounds,
        "additive_increase_Bps": control.additive_increase_Bps or 0,
        "hyper_increase_Bps": control.hyper_increase_Bps or 0,
        "min_rate_Bps": min(control.min_rate_Bps, fabric.line_Bps),
    }
