"""What a congestion control sees. Each hook takes a `Flow`, a `Path` and a `Feedback`.

A control's file extends the first with its state and the second with its settings. docs/fabric/congestion-control.md
is the manual.
"""

from fabricsim.packet.core.records import f64, i64, record

NAMES = ("start", "on_send", "on_ack", "on_loss", "on_notification")


@record
class Hooks:
    """The address of each, or 0 where the control has none."""

    start: i64
    on_send: i64
    on_ack: i64
    on_loss: i64
    on_notification: i64


@record
class Flow:
    """One connection. Hooks set its window and its rate, where 0 is no limit."""

    window_bytes: f64
    rate_Bps: f64
    # These two are the core's.
    next_send_ps: i64
    notified_ps: i64


@record
class Path:
    line_Bps: f64
    round_trip_ps: i64
    packet_bytes: i64
    max_window_bytes: i64
    # A receiver sends a connection at most one notification in this time.
    notification_period_ps: i64


@record
class Feedback:
    now_ps: i64
    # Sent, acknowledged or lost.
    size_bytes: i64
    sent_ps: i64
    marked: i64
