"""A window in the style of Ultra Ethernet's NSCC, steered by ECN marks and queueing delay.

The rules and constants are those of the consortium's reference simulator, scaled by the bandwidth-delay
product. Left out: receiver credits, and steering entropy values away from marked paths.
"""

from fabricsim.packet.core import hooks
from fabricsim.packet.core.hooks import Feedback
from fabricsim.packet.core.records import record

REFERENCE_BDP_BYTES = 150_000
REFERENCE_DELAY_PS = 12_000_000
DELAY_WEIGHT = 0.0125
# Under this delay the path counts as empty, whatever its round trip.
EMPTY_PATH_DELAY_PS = 1_000_000


@record
class Flow(hooks.Flow):
    delay_ps: float
    cut_ps: int
    stepped_ps: int
    period_end_ps: int
    ignore_before_ps: int
    period_bytes: int
    clear_bytes: int
    trimmed: int


@record
class Path(hooks.Path):
    # 0 is three quarters of a round trip.
    target_delay_ps: int = 0


def _resize(flow: Flow, path: Path, size_bytes: float) -> None:
    flow.window_bytes = min(max(size_bytes, path.packet_bytes), path.max_window_bytes)


def _scale(path: Path) -> float:
    return path.line_Bps * path.round_trip_ps * 1e-12 / REFERENCE_BDP_BYTES


def _average_in(flow: Flow, delay_ps: float) -> None:
    flow.delay_ps += DELAY_WEIGHT * (delay_ps - flow.delay_ps)


def _quick_adapt(flow: Flow, path: Path, now_ps: int, delay_ps: int) -> None:
    """Under heavy congestion, drop at once to what the last period delivered."""
    if now_ps < flow.period_end_ps:
        return
    congested = flow.trimmed or delay_ps > 4 * path.target_delay_ps
    if congested and flow.period_bytes < path.max_window_bytes / 8:
        _resize(flow, path, 1.0 * flow.period_bytes)
        flow.ignore_before_ps = now_ps
    flow.trimmed = 0
    flow.period_bytes = 0
    flow.period_end_ps = now_ps + path.round_trip_ps + path.target_delay_ps


def _grow(flow: Flow, path: Path, acked_bytes: int, delay_ps: int) -> None:
    step_bytes = path.packet_bytes * _scale(path) * acked_bytes / flow.window_bytes
    if delay_ps >= path.target_delay_ps:
        _resize(flow, path, flow.window_bytes + 5 * step_bytes)
        return
    flow.clear_bytes = flow.clear_bytes + acked_bytes if delay_ps < EMPTY_PATH_DELAY_PS else 0
    if flow.clear_bytes > flow.window_bytes:
        _resize(flow, path, flow.window_bytes + 0.25 * _scale(path) * acked_bytes)
    else:
        _resize(flow, path, flow.window_bytes + 4 * step_bytes * (path.target_delay_ps - delay_ps) / REFERENCE_DELAY_PS)


def start(flow: Flow, path: Path, feedback: Feedback) -> None:
    path.target_delay_ps = path.target_delay_ps or (3 * path.round_trip_ps + 3) // 4
    flow.window_bytes = path.max_window_bytes
    flow.stepped_ps = feedback.now_ps
    flow.period_end_ps = feedback.now_ps + path.round_trip_ps + path.target_delay_ps


def on_ack(flow: Flow, path: Path, feedback: Feedback) -> None:
    now_ps, target_ps = feedback.now_ps, path.target_delay_ps
    delay_ps = max(0, now_ps - feedback.sent_ps - path.round_trip_ps)
    # A late packet with no mark met a queue that has since gone, so it counts for little.
    _average_in(flow, path.round_trip_ps / 4 if delay_ps > target_ps and not feedback.marked else 1.0 * delay_ps)
    flow.period_bytes += feedback.size_bytes
    _quick_adapt(flow, path, now_ps, delay_ps)
    if feedback.sent_ps < flow.ignore_before_ps:
        return
    if not feedback.marked:
        _grow(flow, path, feedback.size_bytes, delay_ps)
    elif delay_ps >= target_ps:
        flow.clear_bytes = 0
        if flow.delay_ps > target_ps and now_ps >= flow.cut_ps + path.round_trip_ps:
            flow.cut_ps = now_ps
            _resize(flow, path, flow.window_bytes * max(0.5, 1 - 0.8 * (flow.delay_ps - target_ps) / flow.delay_ps))
    if now_ps >= flow.stepped_ps + path.round_trip_ps:
        flow.stepped_ps = now_ps
        _resize(flow, path, flow.window_bytes + 0.15 * path.packet_bytes * _scale(path))


def on_loss(flow: Flow, path: Path, feedback: Feedback) -> None:
    _average_in(flow, 1.0 * path.round_trip_ps)
    flow.trimmed = 1
    _quick_adapt(flow, path, feedback.now_ps, 0)
    if feedback.sent_ps >= flow.ignore_before_ps:
        _resize(flow, path, flow.window_bytes - feedback.size_bytes)
