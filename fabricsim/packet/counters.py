"""What a run did, in all and on each link."""

import numpy as np

from fabricsim.packet.hardware import Hardware
from fabricsim.packet.memory import Memory
from fabricsim.results.result import Columns, NetworkTotals
from fabricsim.spec.units import PS_PER_S

_SUMMED = "payload_bytes", "delivered_bytes", "wire_bytes", "retransmits", "timeouts", "packed_stores", "packed_frames"


def totals(memory: Memory) -> NetworkTotals:
    core, stats = memory.core, memory["stats"]
    return NetworkTotals(
        payload_bytes=core.payload_bytes,
        delivered_bytes=core.delivered_bytes,
        wire_bytes=core.wire_bytes,
        drops=int(stats["drops"].sum() + stats["trims"].sum()),
        link_retries=int(stats["retries"].sum()),
        retransmits=core.retransmits,
        frame_errors=int(stats["lost_frames"].sum()),
        timeouts=core.timeouts,
        packed_stores=core.packed_stores,
        packed_frames=core.packed_frames,
    )


def add_plane(whole: Memory, own: Memory, plane: int) -> None:
    """Count the run of one plane alone as that plane of the whole system's first network."""
    for name in _SUMMED:
        setattr(whole.core, name, getattr(whole.core, name) + getattr(own.core, name))
    links = own.core.fabrics[0].plane_links
    rows = slice(plane * links, (plane + 1) * links)
    whole["links"]["wire_bytes"][rows], whole["stats"][rows] = own["links"]["wire_bytes"][:links], own["stats"][:links]
    whole_peaks, own_peaks = (each["vcs"]["peak_bytes"].reshape(-1, 1 << each.core.vc_shift) for each in (whole, own))
    whole_peaks[rows, 0] = own_peaks[:links].max(axis=1)


def link_table(hardware: Hardware, memory: Memory, time_ps: int) -> Columns:
    """A row per direction of each link, over a run that took `time_ps`."""
    parts = []
    for network in hardware.wiring.networks:
        plane, control = network.plane, network.fabric.flow_control.kind
        links, stats = memory["links"][network.links], memory["stats"][network.links]
        vcs = memory["vcs"].reshape(-1, 1 << hardware.vc_shift)[network.links]
        names = np.array(plane.names, dtype=object)
        busy_ps = stats["busy_ps"] + (links["wire_bytes"] - stats["busy_wire_bytes"]) * links["ps_per_byte"]
        blocked_s = stats["blocked_ps"] / PS_PER_S
        parts.append(
            {
                "network": np.full(len(links), network.name, dtype=object),
                "plane": np.repeat(np.arange(network.planes), plane.links),
                "from": np.tile(names[plane.tail], network.planes),
                "to": np.tile(names[plane.head], network.planes),
                "wire_bytes": links["wire_bytes"],
                "utilisation": np.minimum(1.0, busy_ps / max(1, time_ps)),
                "peak_queue_bytes": vcs["peak_bytes"].max(axis=1, initial=0),
                "pause_s": blocked_s if control == "pfc" else np.zeros(len(links)),
                "credit_stall_s": blocked_s if control == "credit" else np.zeros(len(links)),
                "link_retries": stats["retries"],
                "frame_errors": stats["lost_frames"],
                "drops": stats["drops"] + stats["trims"],
            }
        )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
