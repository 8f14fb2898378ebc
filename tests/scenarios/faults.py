"""Random loss and faults, added to a topology that has neither."""

# For each code, the bit error rates that lose from about one frame in a million to one in ten.
_BER_RANGES = {"none": (1e-10, 3e-6), "rs544": (4e-4, 1.3e-3), "rs272": (1.5e-4, 9e-4)}


def add_loss(draw, system):
    names = [name for name in ("fabric", "scale_out") if name in system]
    for name in draw.sample(names, draw.randint(1, len(names))):
        system[name]["link"] |= _errors(draw, system[name]["link"], least_loss=1e-6)


def add_faults(draw, system, pilot):
    """`pilot` is a packet run without them."""
    if pilot.used_links:
        system["faults"] = [_fault(draw, system, pilot) for _ in range(draw.one(1, 1, 1, 2, 2, 3))]


def _rounded(value):
    return float(f"{value:.2g}")


def _nanoseconds(time_s):
    return f"{round(_rounded(time_s) * 1e9)} ns"


def _errors(draw, link, least_loss):
    if draw.chance(0.6):
        return {"frame_loss": _rounded(draw.log_uniform(least_loss, 0.1))}
    return {"ber": _rounded(draw.log_uniform(*_BER_RANGES[link.get("fec", "rs544")]))}


def _fault(draw, system, pilot):
    network, plane, near, far = draw.choice(pilot.used_links)
    kind = draw.weighted({"down": 4, "slow": 2, "errors": 2, "corrupt": 2})
    # Most of a run can be kernels, so times are often drawn from within one collective where those are known.
    start_s, end_s = draw.choice([(0, pilot.metrics["time_s"]), *pilot.collectives_s[:20]])
    at_s = draw.uniform(start_s, start_s + 0.9 * (end_s - start_s)) if draw.chance(0.8) else 0
    fault = {"kind": kind, "network": network, "at": _nanoseconds(at_s)}
    target = draw.weighted({"link": 3, "node": 2, "plane": 1})
    fault |= {"link": {"link": [near, far]}, "node": {"node": draw.one(near, far)}, "plane": {}}[target]
    if target == "plane" or draw.chance(0.75):
        fault["plane"] = plane

    # A lasting outage with no plane to spare mostly cuts a GPU off, and then there is no time to compare.
    spare_plane = "plane" in fault and system[network]["layout"]["planes"] > 1
    if kind != "corrupt" and draw.chance(0.85 if kind == "down" and not spare_plane else 0.5):
        brief_s, long_s = draw.log_uniform(1e-6, 1e-4), draw.log_uniform(0.05, 2) * pilot.metrics["time_s"]
        fault["duration"] = _nanoseconds(max(1e-7, draw.one(brief_s, long_s, long_s)))
    if kind == "down":
        return fault | draw.some(0.7, detection=["0 ns", "2 us", "100 us", "1 ms"])
    if kind == "slow":
        return fault | {"rate": draw.one("2 Gb/s", "10 Gb/s", "20 Gb/s")}
    if kind == "errors":
        return fault | _errors(draw, system[network]["link"], least_loss=1e-4)
    return fault | draw.some(0.6, skip_frames=[1, 2, 7, 30])
