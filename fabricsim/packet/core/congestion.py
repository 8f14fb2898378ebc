"""The core's side of congestion control: calling a control's hooks, and holding a connection to what they decide."""

from fabricsim.packet.core.hooks import Flow
from fabricsim.packet.core.records import call
from fabricsim.packet.core.state import Core, Fabric


def flow_of(core: Core, index: int) -> Flow:
    return core.flows[index * core.flow_rows]


def tell(core: Core, fabric: Fabric, hook: int, index: int, size_bytes: int, sent_ps: int, marked: int) -> None:
    """Call one of the fabric's hooks for connection `index`, if it has that one."""
    if hook:
        feedback = core.feedback
        feedback.now_ps = core.now_ps
        feedback.size_bytes = size_bytes
        feedback.sent_ps = sent_ps
        feedback.marked = marked
        call(hook, flow_of(core, index), core.paths[fabric.path], feedback)


def pace(core: Core, fabric: Fabric, index: int, wire_bytes: int) -> None:
    flow = flow_of(core, index)
    if flow.rate_Bps:
        tell(core, fabric, fabric.hooks.on_send, index, wire_bytes, core.now_ps, 0)
    if flow.rate_Bps:
        flow.next_send_ps = core.now_ps + int(wire_bytes * 1e12 / flow.rate_Bps)


def should_notify(core: Core, fabric: Fabric, index: int) -> bool:
    flow = flow_of(core, index)
    if flow.notified_ps and core.now_ps < flow.notified_ps + core.paths[fabric.path].notification_period_ps:
        return False
    flow.notified_ps = core.now_ps
    return True
