"""Cables and uplinks, burst errors, loss of lock and the retry limit."""

import pytest
from fabrics import SMALL_LEAF_SPINE, time_ns, topology, traffic
from pytest import approx

import fabricsim as fs
from fabricsim.packet.fec import codeword_error_rate, lock_losses_per_s
from fabricsim.spec.link import Link

TWO_PLANES = {"kind": "single-tier", "planes": 2}
FLAP = {"link": ["gpu0", "switch0"], "plane": 0, "at": "10 us", "duration": "100 ms", "detection": "1 s"}

# With 1, 2 and 4 codewords interleaved, when three wrong symbols in four are followed by another.
BURSTS = {
    1e-5: (1.8e-11, 6.5e-20, 1.9e-33),
    1e-4: (2.4e-9, 1.2e-15, 4.0e-23),
    2e-4: (2.6e-8, 1.2e-13, 3.7e-19),
    5e-4: (1.3e-6, 2.1e-10, 1.3e-13),
}


def shown(system, **changes):
    return fs.show(system, set={key.replace("__", "."): value for key, value in changes.items()}).to_dict()["fabric"]


@pytest.mark.parametrize("ber", BURSTS)
def test_burst_errors_give_the_reference_table(ber):
    found = [codeword_error_rate(ber, "rs544", 0.75, interleave) for interleave in (1, 2, 4)]
    assert found == approx(BURSTS[ber], rel=0.05, abs=0)


def test_a_chain_with_no_memory_gives_independent_errors():
    assert codeword_error_rate(5e-4, "rs544", 1e-3, 1) == approx(codeword_error_rate(5e-4, "rs544"), rel=0.01)


def test_bursts_reach_the_frames():
    link = {"ber": 2e-3, "burst": 0.75, "interleave": 1, "relock": 0}
    result = traffic(topology(link=link, link_retry=True), "pair", 2**26)
    loss = 1 - (1 - codeword_error_rate(2e-3, "rs544", 0.75, 1)) ** (1 + 4160 / 640)
    frames = 2 * 2**26 / 4096 + result.network.link_retries
    assert result.network.frame_errors == approx(frames * loss, rel=0.15)


@pytest.mark.parametrize(("ber", "expected"), [(1e-3, 1.4e-4), (1.4e-3, 4), (1.63e-3, 213)])
def test_three_bad_codewords_in_a_row_lose_lock(ber, expected):
    assert lock_losses_per_s(Link.model_validate({"rate": "200 Gb/s", "ber": ber})) == approx(expected, rel=0.1)


def test_a_link_carries_nothing_while_it_locks_again():
    link = {"rate": "200 Gb/s", "latency": "10 ns", "ber": 1.7e-3, "relock": "300 us"}
    system = topology(layout="full-mesh", link=link, link_retry={"max_replays": 255}, endpoint={"train": 0})
    locked, unlocked = (time_ns(system, "pair", 2**31, fabric__link__relock=time) for time in (0, "300 us"))
    rate_per_s = lock_losses_per_s(Link.model_validate(link))
    # Data needs one direction and its ACKs the other.
    assert unlocked / locked == approx((1 + rate_per_s * 300e-6) ** 2, rel=0.07)
    assert unlocked > 1.2 * locked


def test_with_no_transport_retry_waits_for_the_lock():
    link = {"rate": "200 Gb/s", "latency": "10 ns", "ber": 1.7e-3, "relock": "5 ms"}
    result = traffic(topology(layout="full-mesh", link=link, link_retry=True), "pair", 2**28)
    assert result.network.delivered_bytes == 2**28
    assert result.time_s > 2**28 / 25e9 + 5e-3


def test_the_size_of_trains_does_not_decide_when_retry_gives_up():
    timers = [
        fs.show("ualink-256", set={"fabric.endpoint.train": train}).values["fabric.link_retry.timer"]
        for train in (0, "4 KiB")
    ]
    assert timers[0] == timers[1]


def test_routes_move_when_link_retry_gives_up():
    system = topology(
        2, [FLAP], layout=TWO_PLANES, transport="go-back-n", link_retry={"timer": "1 us", "max_replays": 50}
    )
    # One plane goes on. The other's share follows once 50 replays and 10 us of detection have passed.
    assert time_ns(system, "pair", 2**22) == approx(10_000 + 51_000 + 10_000 + 512 * 41.6 - 10_000 + 1000, rel=0.03)


def test_255_replays_means_never_giving_up():
    flap = FLAP | {"duration": "2 ms"}
    result = traffic(topology(2, [flap], link_retry={"timer": "1 us", "max_replays": 255}), "pair", 2**22)
    assert result.time_s == approx(2e-3 + 1024 * 41.6e-9, rel=0.002)


@pytest.mark.parametrize("fidelity", ["fast", "packet"])
def test_a_long_flap_costs_a_preset_microseconds(fidelity):
    found = fs.collective("sue-72", ranks=8, sizes="64MiB", fidelity=fidelity, set={"faults": [FLAP]})
    healthy = fs.collective("sue-72", ranks=8, sizes="64MiB")
    assert 1 < found.to_dict()["rows"][0]["time_s"] / healthy.to_dict()["rows"][0]["time_s"] < 1.3


@pytest.mark.parametrize(("length", "medium", "expected_ns"), [("3 m", "copper", 477.6), ("30 m", "optical", 747.6)])
def test_latency_from_length_gives_the_sue_framework_s_budget(length, medium, expected_ns):
    link = {"rate": "800 Gb/s", "interleave": 4, "length": length, "medium": medium}
    assert shown("sue-72", fabric__link=link)["idle_latency_s"] * 1e9 == approx(expected_ns)


def test_a_shorter_code_has_less_to_gather():
    long, short = (shown("sue-72", fabric__link={"length": "1 m", "fec": fec}) for fec in ("rs544", "rs272"))
    assert (long["idle_latency_s"] - short["idle_latency_s"]) * 1e9 == approx(2 * 2 * 320 / 25)


def test_a_length_and_a_latency_together_are_refused():
    with pytest.raises(fs.InputError, match=r"fabric.link.length: derives the latency"):
        traffic(topology(link={"length": "3 m"}))


def test_uplinks_have_their_own_rate_latency_medium_and_errors():
    uplink = {"rate": "400 Gb/s", "latency": "1 us", "medium": "optical", "frame_loss": 0.01}
    system = topology(8, layout=SMALL_LEAF_SPINE | {"planes": 2, "uplink": uplink}, link={"ber": 1e-9}, link_retry=True)
    summary = shown(system)
    assert (summary["cables"], summary["optics"]) == (2 * (8 + 2 * 4), 2 * 2 * 2 * 4)
    assert summary["idle_latency_s"] * 1e9 == approx(2 * 200 + 2 * 1000 + 3 * 400)
    links = traffic(system, "all-to-all", 2**20).table("links")
    at_spines = links["from"].str.startswith("spine") | links["to"].str.startswith("spine")
    assert links["frame_errors"][at_spines].sum() > 50
    assert links["frame_errors"][~at_spines].sum() == 0


def test_a_probe_tells_a_long_queue_from_a_loss():
    def incast(**transport):
        fabric = {"flow_control": "credit", "transport": {"kind": "go-back-n", "timeout": "4 us"} | transport}
        return traffic(topology(32, **fabric), "incast", 2**19)

    probing, resending = incast(probe=True), incast()
    assert (probing.network.retransmits, probing.network.timeouts) == (0, 0)
    assert probing.time_s * 1e9 == approx(31 * 128 * 41.6, rel=0.01)
    assert resending.network.retransmits > 1000


@pytest.mark.parametrize("kind", ["go-back-n", "selective"])
def test_a_lost_last_packet_costs_the_timeout_and_a_probe_s_round_trip(kind):
    lost = {"kind": "corrupt", "link": ["gpu0", "switch0"]}
    result = traffic(topology(2, [lost], transport={"kind": kind, "timeout": "20 us", "probe": True}))
    assert result.time_s * 1e9 == approx(20_000 + 2 * (800 + 2 * 0.64) + 800 + 2 * 41.6)
    assert result.network.timeouts == 1


def test_the_default_replay_timer_waits_for_a_slow_port():
    """Each replay waits 5 us for its port, in which a timer of three round trips would run out three times."""
    link, retry = {"frame_loss": 0.02}, {"max_replays": 3}
    result = traffic(topology(link=link, link_retry=retry, endpoint={"packet_time": "5 us"}), size_bytes=2**21)
    assert result.network.link_retries > 0
    assert not any("retry limit" in warning for warning in result.warnings)
