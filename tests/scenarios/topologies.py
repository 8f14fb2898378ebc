"""Topologies without loss or faults. Buffers and timers can be tight, but never so tight that they are refused."""

from fabricsim.spec.presets import preset_names

# No frame drawn here is larger, with its headers and its last cell.
_FRAME_BYTES = 12_000
# Detours on a torus or a graph need up to this many virtual channels.
_VIRTUAL_CHANNELS = 6


def topology(draw, loses_frames):
    gpus = draw.one(2, 3, 4, 4, 5, 6, 6, 8, 8, 8, 9, 12, 13, 16)
    domain = draw.randint(2 if gpus > 2 else 1, gpus // 2 + (gpus > 2)) if draw.chance(0.3) else gpus
    system = {"gpus": gpus, "fabric": _fabric(draw, domain, loses_frames, even=gpus % domain == 0)}
    if domain < gpus:
        system |= {"domain": domain, "scale_out": _fabric(draw, gpus, loses_frames, even=True)}
    own = {"memory": "48 GB", "memory_bandwidth": "6 TB/s", "bf16": "2 PFLOP/s", "fp8": "4 PFLOP/s"}
    system |= draw.some(0.4, accelerator=[*preset_names("accelerator"), own])
    system |= draw.some(0.1, libraries=[{"custom": {"extends": "custom", "launch": "5 us"}}])
    return system | draw.some(0.15, host=[draw.randint(1, domain)])


def _fabric(draw, gpus, loses_frames, even):
    """`even` says that every domain has `gpus` GPUs, which a torus and a graph need."""
    layout = _layout(draw, gpus, even)
    flow_control = _flow_control(draw)
    link_retry = _link_retry(draw)
    # With no transport the first lost packet ends the run, which should happen now and then and no more.
    safe = flow_control["kind"] != "none" and not loses_frames
    transport = _transport(draw, layout, unreliable=draw.chance(0.3 if safe else 0.06))
    fabric = {
        "layout": layout,
        "link": {"rate": draw.one("25 Gb/s", "100 Gb/s", "100 Gb/s", "200 Gb/s", "400 Gb/s", "800 Gb/s", "450 GB/s")}
        | draw.some(0.8, latency=["10 ns", "66 ns", "150 ns", "500 ns"])
        | draw.some(
            0.25, fec=["none", "rs544", "rs272"], interleave=[1, 2, 4], medium=["copper", "optical"], burst=[0.5]
        ),
        "switch": draw.some(0.8, latency=["100 ns", "250 ns", "700 ns"])
        | draw.some(0.5, forwarding=["cut-through", "store-and-forward"], reduction=[True, True, False])
        | draw.some(0.1, ports=[64, 512], reduction_rate=["50 GB/s"]),
        "endpoint": {"access": draw.one("store", "dma", "dma")}
        | draw.some(0.6, latency=["50 ns", "300 ns", "1400 ns"])
        | draw.some(0.2, store_size=["32 B", "64 B", "256 B"], stripe=["256 B", "4 KiB", "64 KiB"])
        | draw.some(0.1, train=["0 B", "1 KiB", "8 KiB"])
        | draw.some(
            0.15, outstanding=["32 KiB", "512 KiB"], packet_time=["10 ns", "75 ns"], pack_wait=["50 ns", "1 us"]
        )
        | draw.some(0.07, drain_rate=["10 GB/s", "200 GB/s"], receive_time=["40 ns"], staging_rate=["32 GB/s"]),
        "framing": _framing(draw),
        "link_retry": link_retry,
        "flow_control": flow_control,
        "transport": transport,
    }
    # Go-back-N takes reordering for loss, so it is seldom sprayed.
    routings = {"ecmp": 20 if transport["kind"] == "go-back-n" else 1, "spray": 1, "adaptive": 1}
    fabric["routing"] = draw.weighted(routings)
    if draw.chance(0.25):
        names = draw.sample(["default", "collective", "kv", "gradient"], draw.randint(2, 4))
        fabric["classes"] = {name: draw.one(0.1, 1, 1, 4) for name in names}
    if "credits" not in flow_control and draw.chance(0.35):
        fabric["switch"]["buffer"] = f"{_buffer_bytes(draw, fabric, gpus)} B"
    return fabric


def _layout(draw, gpus, even):
    kinds = {"single-tier": 3, "leaf-spine": 3, "rail-optimised": 1, "full-mesh": 1}
    kind = draw.weighted(kinds | ({"torus": 1.5, "graph": 1.5} if even else {})) if gpus > 1 else "single-tier"
    layout = {"kind": kind, "planes": draw.one(1, 1, 2, 2, 3, 4)}
    if kind in ("leaf-spine", "rail-optimised"):
        per_leaf = layout["gpus_per_leaf"] = draw.randint(1, min(4, gpus - 1))
        layout |= draw.one({}, {"spines": draw.randint(1, 3)}, {"oversubscription": draw.one(1, 2, 4)})
        layout |= draw.some(0.2, links_per_spine=[2], gpus_per_nic=[draw.divisor(per_leaf)])
        # Left to itself, the number of spines follows from the uplinks' rate and can be large.
        if "spines" in layout:
            layout |= draw.some(0.6, uplink_rate=["100 Gb/s", "400 Gb/s", "1.6 Tb/s"])
        layout |= draw.some(0.2, uplink=[{"latency": "600 ns"}, {"length": "30 m", "medium": "optical"}])
    elif kind == "torus":
        first = draw.divisor(gpus)
        second = draw.divisor(gpus // first)
        layout["dims"] = [length for length in (first, second, gpus // first // second) if length > 1]
    elif kind == "graph":
        layout["edges"] = _edges(draw, gpus)
    return layout


def _edges(draw, gpus):
    """A tree of switches with the GPUs on it, and a few more links anywhere."""
    switches = [f"s{index}" for index in range(draw.randint(1, 4))]
    ends = [f"gpu{index}" for index in range(gpus)]
    edges = [[switch, draw.choice(switches[:index])] for index, switch in enumerate(switches) if index]
    edges += [[gpu, draw.choice(switches)] for gpu in ends]
    return edges + [draw.sample(switches + ends, 2) for _ in range(draw.randrange(4))]


def _framing(draw):
    if draw.chance(0.9):
        return draw.choice(preset_names("framing"))
    framing = {"overhead": draw.one("12 B", "40 B", "90 B"), "max_payload": draw.one("256 B", "1500 B", "9000 B")}
    return framing | draw.some(
        0.4, min_wire=["84 B"], pad_to=["16 B"], command=["16 B"], ack=["64 B"], response=["16 B"]
    )


def _link_retry(draw):
    if draw.chance(0.5):
        return False
    tuning = {"buffer": ["16 KiB", "256 KiB"], "timer": ["30 us"], "ack_spacing": ["512 B", "8 KiB"]}
    return {"enabled": True} | draw.some(0.15, **tuning, max_replays=[3, 1000])


def _flow_control(draw):
    kind = draw.one("none", "credit", "credit", "pfc", "pfc")
    if kind == "credit":
        tuning = {"credits": ["16 KiB", "128 KiB"], "cell": ["64 B", "256 B"], "return_spacing": ["0 B", "4 KiB"]}
        return {"kind": kind} | draw.some(0.25, **tuning)
    if kind == "pfc":
        thresholds = draw.one({}, {}, {"xoff": "30 kB"}, {"xoff": "100 kB", "xon": "50 kB"})
        return {"kind": kind} | thresholds | draw.some(0.2, headroom=["30 kB", "1 MB"], reaction=["100 ns", "1 us"])
    return {"kind": kind}


def _transport(draw, layout, unreliable):
    if unreliable:
        return {"kind": "none"}
    kind = draw.one("go-back-n", "selective")
    # A timeout must outlast the round trip, which is short only through one switch.
    timeouts = ["200 us", "1 ms"] + (["40 us"] if layout["kind"] == "single-tier" else [])
    transport = {"kind": kind, "congestion_control": _congestion_control(draw)} | draw.some(0.4, timeout=timeouts)
    transport |= draw.some(0.2, window=["16 KiB", "128 KiB", "1 MiB"], ack_spacing=["4 KiB", "64 KiB"])
    transport |= draw.some(0.1, max_retries=[7, 1000], window_packets=[64]) | draw.some(0.25, probe=[True])
    if kind == "selective":
        transport |= draw.one({}, {}, {"trimming": False}, {"trim_above": draw.one("32 kB", "200 kB")})
    return transport


def _congestion_control(draw):
    control = {"kind": draw.one("none", "none", "dcqcn", "nscc")}
    if control["kind"] == "none":
        return control
    if draw.chance(0.4):
        control |= {"ecn_min": draw.one("5 kB", "40 kB"), "ecn_max": "200 kB", "ecn_probability": draw.one(0.1, 1)}
    if control["kind"] == "nscc":
        return control | draw.some(0.3, target_delay=["1 us", "10 us"])
    periods = {"alpha_period": ["55 us"], "cut_period": ["50 us"], "increase_period": ["20 us", "55 us"]}
    rates = {"additive_increase": ["1 Gb/s"], "hyper_increase": ["5 Gb/s"], "min_rate": ["100 Mb/s", "10 Gb/s"]}
    return control | draw.some(0.2, **periods, **rates, gain=[1 / 16], fast_recovery_rounds=[5])


def _buffer_bytes(draw, fabric, gpus):
    if fabric["flow_control"]["kind"] != "credit":
        return draw.one(60_000, 300_000, 600_000, 4_000_000)
    # Credits need room for a frame in every virtual channel of every port.
    single_tier = fabric["layout"]["kind"] == "single-tier"
    channels = gpus if single_tier else max(12, 2 * gpus) * _VIRTUAL_CHANNELS
    return draw.one(1, 2, 8) * _FRAME_BYTES * channels * len(fabric.get("classes", ["default"]))
