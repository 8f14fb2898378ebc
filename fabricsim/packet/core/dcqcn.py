"""DCQCN (Zhu et al., SIGCOMM 2015): ECN marks come back as notifications that cut the sender's rate.

Its two timers are worked out when needed rather than run. Left out: the byte counter, so the rate
rises by the timer alone: fast recovery, one round of additive increase per recovery round, then hyper.
"""

import math

from fabricsim.packet.core import hooks
from fabricsim.packet.core.hooks import Feedback
from fabricsim.packet.core.records import record


@record
class Flow(hooks.Flow):
    target_Bps: float
    alpha: float
    cut_ps: int
    increases: int


@record
class Path(hooks.Path):
    gain: float = 1 / 256
    alpha_period_ps: int = 1_000_000
    increase_period_ps: int = 300_000_000
    fast_recovery_rounds: int = 1
    # 0 is 5 and 50 Mb/s for each 25 Gb/s of the link, as in the HPCC paper's DCQCN.
    additive_increase_Bps: float = 0
    hyper_increase_Bps: float = 0
    min_rate_Bps: float = 1e9 / 8


def _recover(flow: Flow, path: Path, now_ps: int) -> None:
    due = (now_ps - flow.cut_ps) // path.increase_period_ps
    while flow.increases < due and flow.rate_Bps < path.line_Bps:
        flow.increases += 1
        if flow.increases > 2 * path.fast_recovery_rounds:
            flow.target_Bps += path.hyper_increase_Bps or path.line_Bps / 500
        elif flow.increases > path.fast_recovery_rounds:
            flow.target_Bps += path.additive_increase_Bps or path.line_Bps / 5000
        flow.target_Bps = min(flow.target_Bps, path.line_Bps)
        flow.rate_Bps = min(flow.target_Bps, (flow.rate_Bps + flow.target_Bps) / 2 + 1)


def on_send(flow: Flow, path: Path, feedback: Feedback) -> None:
    _recover(flow, path, feedback.now_ps)


def on_notification(flow: Flow, path: Path, feedback: Feedback) -> None:
    if not flow.rate_Bps:
        flow.rate_Bps = path.line_Bps
        flow.target_Bps = path.line_Bps
        flow.alpha = 1.0
    else:
        _recover(flow, path, feedback.now_ps)
        quiet_periods = max(0, (feedback.now_ps - flow.cut_ps) // path.alpha_period_ps - 1)
        flow.alpha = flow.alpha * math.pow(1 - path.gain, quiet_periods + 1.0) + path.gain
        # Cuts with no rise between them keep the first one's target.
        if flow.increases:
            flow.target_Bps = flow.rate_Bps
    flow.rate_Bps = max(path.min_rate_Bps, flow.rate_Bps * (1 - flow.alpha / 2))
    flow.cut_ps = feedback.now_ps
    flow.increases = 0
