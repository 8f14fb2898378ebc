"""What must hold on any fabric, over seeded random ones."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fabrics import run_flows, topology

from fabricsim.packet.core import state
from fabricsim.packet.graph import PULLED, PUSHED


def random_system(rng):
    gpus = rng.choice([2, 3, 6, 8, 12])
    layout = rng.choice(
        [
            {"kind": "single-tier"},
            {"kind": "leaf-spine", "gpus_per_leaf": rng.choice([2, 3]), "spines": rng.choice([1, 2, 3])},
            {"kind": "leaf-spine", "gpus_per_leaf": 2, "uplink_rate": rng.choice(["100 Gb/s", "1.6 Tb/s"])},
            {"kind": "full-mesh"},
            {"kind": "torus", "dims": [2, gpus // 2] if gpus % 2 == 0 else [gpus]},
        ]
    ) | {"planes": rng.choice([1, 2, 3])}
    loss = rng.choice([0, 0, 1e-5, 0.01, 0.1])
    link_retry, flow_control = rng.random() < 0.5, rng.choice(["none", "credit", "pfc"])
    transports = [
        {"kind": kind, "congestion_control": control}
        for kind in ("go-back-n", "selective")
        for control in ("none", "dcqcn", "nscc")
    ]
    transports += [{"kind": "selective", "trim_above": "10 kB"}, {"kind": "go-back-n", "window": "6 kB"}]
    if flow_control != "none" and (link_retry or not loss):
        transports += ["none"] * 4
    transport = rng.choice(transports)
    faults = []
    if transport != "none" and rng.random() < 0.4:
        fault = {"at": f"{rng.randrange(3000)} ns", "detection": rng.choice(["0", "2 us"]), "plane": 0}
        faults = [fault if layout["planes"] > 1 else fault | {"node": "gpu1", "duration": rng.choice(["1 us", "9 us"])}]
    return topology(
        gpus,
        faults,
        layout=layout,
        link={"rate": rng.choice(["100 Gb/s", "450 GB/s"]), "latency": f"{rng.randrange(300)} ns", "frame_loss": loss},
        switch={
            "latency": f"{rng.randrange(500)} ns",
            "forwarding": rng.choice(["cut-through", "store-and-forward"]),
            "buffer": rng.choice([None, "30 kB" if flow_control == "none" else "600 kB"]),
        },
        endpoint={"latency": rng.choice(["0", "50 ns"]), "access": rng.choice(["store", "dma"])},
        framing=rng.choice(["rocev2", "sue", "nvlink", "ualink", "sue-t"]),
        link_retry=link_retry,
        flow_control=flow_control,
        transport=transport,
        routing=rng.choice(["ecmp", "spray", "adaptive"]),
    )


def with_random_endpoint(system, rng):
    fabric = system["fabric"]
    limits = {
        "outstanding": ["4 KiB", "40 kB", "1 MiB"],
        "packet_time": ["3 ns", "75 ns"],
        "pack_wait": ["20 ns", "2 us"],
        "drain_rate": ["5 GB/s", "200 GB/s"],
        "store_size": ["32 B", "256 B"],
    }
    fabric["endpoint"] |= {key: rng.choice(values) for key, values in limits.items() if rng.random() < 0.4}
    fabric["framing"] = rng.choice([fabric["framing"], "sue-t-delivery", "sue-t"])
    if fabric["transport"] != "none":
        fabric["transport"] = fabric["transport"] | rng.choice([{}, {"probe": True, "timeout": "5 us"}])
        fabric["transport"] |= rng.choice([{}, {}, {"window_packets": 3}])
    return system


def random_issue(seed, flows):
    """Odd seeds pull some flows, under a kernel's limit or none, and issue some over time."""
    rng = np.random.default_rng(seed)
    choices = {"kind": [PUSHED, PULLED], "issue_ps": [0, 10**5, 10**7], "in_flight_bytes": [0, 0, 8192]}
    return {key: rng.choice(values, flows) for key, values in choices.items()} if seed % 2 else {}


def random_case(seed):
    rng = random.Random(seed)
    system = with_random_endpoint(random_system(rng), rng) if seed % 2 else random_system(rng)
    ends = [rng.sample(range(system["gpus"]), 2) for _ in range(rng.randrange(1, 30))]
    sizes = [rng.choice([0, 4, 4097, rng.randrange(200_000)]) for _ in ends]
    if system["fabric"]["transport"] == "none":
        system["fabric"]["switch"]["buffer"] = None
    return system, *np.array(ends).T, np.array(sizes)


def free_records(pool, table):
    count, index = 0, pool.free
    while index:
        count, index = count + 1, table[index].next
    return count


def check_invariants(seed):
    system, src, dst, sizes = random_case(seed)
    engine, finish_ns = run_flows(system, src, dst, sizes, seed, **random_issue(seed, len(src)))
    core, memory, hardware = engine.core, engine.memory, engine.hardware
    assert core.delivered_bytes == core.payload_bytes == sizes.sum() <= core.wire_bytes
    assert not memory["messages"]["left_bytes"].any()

    ports_Bps = np.bincount(hardware.wiring.networks[0].plane.tail, hardware.wiring.networks[0].plane.rate_Bps)
    for end in (src, dst):
        load_bytes = np.bincount(end, sizes, minlength=len(ports_Bps))
        assert finish_ns.max() >= (load_bytes / ports_Bps / system["fabric"]["layout"]["planes"]).max() * 1e9

    if core.status == state.DRAINED:
        assert (memory["vcs"]["credit_bytes"] == hardware.new_memory(0)["vcs"]["credit_bytes"]).all()
        assert not (memory["vcs"]["held_bytes"].any() or memory["vcs"]["paused"].any())
        assert not memory["nodes"]["used_bytes"].any()
        assert free_records(core.packet_pool, core.packets) == core.packet_pool.used - 1
        assert not memory["outstanding"]["used_bytes"].any()
    else:
        assert system["faults"]
    if system["fabric"]["flow_control"] != "none" and not any("drop" in warning for warning in hardware.warnings):
        assert not memory["stats"]["drops"].any()
    if not (memory["stats"]["lost_frames"].any() or memory["stats"]["drops"].any() or system["faults"]):
        assert core.timeouts == 0


@pytest.mark.parametrize("first_seed", range(0, 240, 40))
def test_bytes_and_credits_are_conserved_and_no_bound_is_beaten(first_seed):
    for seed in range(first_seed, first_seed + 40):
        check_invariants(seed)


def fingerprint(seed):
    system, src, dst, sizes = random_case(seed)
    engine, finish_ns = run_flows(system, src, dst, sizes // 8, seed, **random_issue(seed, len(src)))
    return [finish_ns.tolist(), engine.core.wire_bytes, engine.core.retransmits]


def test_the_interpreter_and_another_process_give_the_compiled_result():
    code = "import json, test_properties as t; print(json.dumps([t.fingerprint(seed) for seed in range(16)]))"
    folders = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    settings = {"NUMBA_DISABLE_JIT": "1", "PYTHONHASHSEED": "7", "PYTHONPATH": folders}
    interpreted = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, capture_output=True, check=True
    )
    assert json.loads(interpreted.stdout) == [fingerprint(seed) for seed in range(16)]


def test_the_seed_decides_which_frames_are_lost():
    system = topology(link={"frame_loss": 0.05}, link_retry=True)
    first, again, other = (run_flows(system, 0, 1, 2**20, seed)[1][0] for seed in (1, 1, 2))
    assert first == again != other
