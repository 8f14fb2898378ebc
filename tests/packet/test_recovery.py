"""Frame errors, link retry and end-to-end retry."""

import numpy as np
import pytest
from fabrics import LINK_NS, PACKET_NS, SMALL_LEAF_SPINE, SWITCH_NS, time_ns, topology, traffic
from pytest import approx

import fabricsim as fs
from fabricsim.packet.fec import codeword_error_rate, frame_loss
from fabricsim.spec.link import Link

UP = ["gpu0", "switch0"]
ACK_NS, SIGNAL_NS = 0.64, 0.08
GO_BACK_N = {"kind": "go-back-n", "timeout": "100 us", "ack_spacing": "4 KiB"}
SELECTIVE = GO_BACK_N | {"kind": "selective", "congestion_control": "none"}
# A packet there and its ACK back, through one store-and-forward switch.
PATH_ROUND_TRIP_NS = 2 * (PACKET_NS + ACK_NS) + 2 * (2 * LINK_NS + SWITCH_NS)


def corrupt(skip_frames, link=UP, at="0"):
    return {"kind": "corrupt", "link": link, "skip_frames": skip_frames, "at": at}


def cost_ns(faults, packets, **fabric):
    """What the faults add to one message, and the run with them."""
    clean, struck = (traffic(topology(faults=f, **fabric), "pair", packets * 4096) for f in ((), faults))
    assert struck.network.delivered_bytes == packets * 4096
    return (struck.time_s - clean.time_s) * 1e9, struck.network


@pytest.mark.parametrize(
    ("fec", "rates"),
    [
        ("rs544", (2.1e-34, 2.7e-23, 1.4e-18, 8.2e-13, 2.8e-8, 1.5e-4)),
        ("rs272", (6.5e-18, 2.3e-12, 5.3e-10, 4.2e-7, 8.0e-5, 6.4e-3)),
    ],
)
def test_codeword_error_rates(fec, rates):
    found = [codeword_error_rate(ber, fec) for ber in (1e-5, 5e-5, 1e-4, 2.4e-4, 5e-4, 1e-3)]
    assert found == approx(rates, rel=0.04, abs=0)


def test_frame_loss_counts_every_codeword_that_a_frame_touches():
    link = Link.model_validate({"rate": "400 Gb/s", "ber": 2.4e-4, "fec": "RS(544)"})
    assert frame_loss(link, 84) == approx(8.2e-13 * (2 + 84 / 640), rel=0.01, abs=0)


def test_frames_are_lost_at_the_rate_that_the_bit_error_rate_gives():
    network = traffic(topology(link={"ber": 1e-3}, link_retry=True), "pair", 2**28).network
    frames = 2 * 2**16 + network.link_retries
    assert network.frame_errors == approx(frames * 1.5e-4 * (2 + 4160 / 640), rel=0.25)


def test_link_retry_costs_a_link_round_trip():
    added_ns, network = cost_ns([corrupt(20)], 100, link_retry=True)
    frames = np.ceil((PACKET_NS + 2 * LINK_NS + SIGNAL_NS) / PACKET_NS)
    assert added_ns == approx(frames * PACKET_NS, abs=0.01)
    assert (network.link_retries, network.retransmits) == (frames, 0)


def test_link_retry_recovers_the_last_frame_as_quickly():
    added_ns, _ = cost_ns([corrupt(99)], 100, link_retry=True)
    assert added_ns == approx(PACKET_NS + 2 * LINK_NS + SIGNAL_NS, abs=0.01)


def test_a_damaged_replay_waits_for_the_replay_timer():
    faults = [corrupt(0), corrupt(0, at="100 ns")]
    added_ns, network = cost_ns(faults, 1, link_retry={"timer": "5 us"})
    assert added_ns == approx(PACKET_NS + 2 * LINK_NS + SIGNAL_NS + 5000, abs=0.01)
    assert network.link_retries == 2


def test_go_back_n_costs_a_path_round_trip():
    added_ns, network = cost_ns([corrupt(20)], 100, transport=GO_BACK_N)
    # The gap shows when the next packet arrives.
    packets = np.ceil((PACKET_NS + PATH_ROUND_TRIP_NS) / PACKET_NS)
    assert added_ns == approx(packets * PACKET_NS, abs=0.01)
    assert (network.link_retries, network.retransmits, network.timeouts) == (0, packets, 0)


def test_selective_repeat_resends_only_what_was_lost():
    added_ns, network = cost_ns([corrupt(20)], 100, transport=SELECTIVE)
    assert added_ns == approx(PACKET_NS, abs=0.01)
    assert network.retransmits == 1


@pytest.mark.parametrize("transport", [GO_BACK_N, SELECTIVE])
def test_a_lost_last_packet_costs_the_timeout(transport):
    added_ns, network = cost_ns([corrupt(0)], 1, transport=transport)
    assert added_ns == approx(100_000, abs=0.01)
    assert network.timeouts == 1


@pytest.mark.parametrize("transport", [GO_BACK_N, SELECTIVE, "go-back-n", "selective"])
def test_a_lost_last_ack_delivers_nothing_twice(transport):
    added_ns, network = cost_ns([corrupt(0, ["gpu1", "switch0"])], 1, transport=transport)
    assert (added_ns, network.retransmits, network.delivered_bytes) == (0, 1, 4096)


@pytest.mark.parametrize("loss", [0.002, 0.01])
@pytest.mark.parametrize("recovery", ["link", "end to end"])
def test_goodput_follows_the_go_back_n_formula(recovery, loss):
    """(1 - p) / (1 + (N - 1) p), with N the packets sent before the loss is known."""
    if recovery == "link":
        fabric, window = {"link_retry": True}, np.ceil((PACKET_NS + 2 * LINK_NS) / PACKET_NS)
    else:
        fabric, window = {"transport": GO_BACK_N}, np.ceil((PACKET_NS + PATH_ROUND_TRIP_NS) / PACKET_NS)
    packets, bad_link = 200_000, {"kind": "errors", "link": UP, "frame_loss": loss}
    goodput = packets * PACKET_NS / time_ns(topology(faults=[bad_link], **fabric), "pair", packets * 4096)
    assert goodput == approx((1 - loss) / (1 + (window - 1) * loss), rel=0.03)


def test_replays_spend_no_credits():
    """Credits for only a few packets would soon run out if each replay spent them again."""
    system = topology(link={"frame_loss": 0.1}, link_retry=True, flow_control={"kind": "credit", "credits": "20 KiB"})
    network = traffic(system, "pair", 2**22).network
    assert network.delivered_bytes == 2**22
    assert network.link_retries > 200


def test_a_small_replay_buffer_limits_the_rate_and_says_so():
    result = traffic(topology(link_retry={"buffer": f"{4 * 4160} B"}), "pair", 4000 * 4096)
    assert result.time_s * 1e9 == approx(1000 * (PACKET_NS + 2 * LINK_NS + SIGNAL_NS), rel=0.01)
    assert f"needs {40_000 + 2 * 4160 + 8} B" in result.warnings[0]


def test_one_bad_link_among_good_ones_shows_in_the_link_table():
    bad_link = {"kind": "errors", "link": ["gpu2", "switch0"], "frame_loss": 0.05}
    links = traffic(topology(4, faults=[bad_link], link_retry=True), "all-to-all", 2**20).table("links")
    retried = links[links["link_retries"] > 0]
    assert set(zip(retried["from"], retried["to"], strict=True)) == {("gpu2", "switch0"), ("switch0", "gpu2")}


def test_the_retry_limit_takes_a_link_down_and_traffic_moves():
    bad_link = {"kind": "errors", "link": UP, "plane": 1, "frame_loss": 1}
    fabric = {"layout": {"kind": "single-tier", "planes": 2}, "link_retry": {"max_replays": 3}, "transport": GO_BACK_N}
    result = traffic(topology(faults=[bad_link], **fabric), "pair", 2**22)
    assert result.network.delivered_bytes == 2**22
    assert "gpu0 -> switch0 (plane 1) reached its retry limit" in result.warnings[0]


def test_loss_that_nothing_recovers_names_the_link():
    with pytest.raises(fs.SimulationError, match=r"(?s)lost on link gpu0 -> switch0.*GPU 1 waits for 4 KiB from GPU 0"):
        traffic(topology(faults=[corrupt(0)]))


def test_a_hopeless_link_ends_the_run_and_is_named():
    bad_link = {"kind": "errors", "link": ["switch0", "gpu1"], "frame_loss": 1}
    with pytest.raises(fs.SimulationError, match=r"GPU 0 gave up on GPU 1.*switch0 -> gpu1"):
        traffic(topology(faults=[bad_link], transport="go-back-n"))


def test_a_timeout_shorter_than_the_queue_resends_needlessly():
    system = topology(256, flow_control="credit", transport=GO_BACK_N | {"timeout": "5 us"})
    network = traffic(system, "incast", 2**16).network
    assert network.timeouts > 0
    assert (network.frame_errors, network.drops, network.delivered_bytes) == (0, 0, 255 * 2**16)


def test_go_back_n_takes_reordering_for_loss_and_selective_does_not():
    def run(transport):
        slow = {"kind": "slow", "link": ["leaf0", "spine0"], "rate": "100 Gb/s"}
        return traffic(
            topology(8, [slow], layout=SMALL_LEAF_SPINE, routing="spray", transport=transport), "pair", 2**18
        )

    assert run("go-back-n").network.retransmits > 0
    assert "reorders packets" in run("go-back-n").warnings[0]
    assert run("selective").network.retransmits == 0


def test_a_link_that_could_lose_frames_and_does_not_is_as_quick_as_one_that_cannot():
    clean, watched = (
        traffic(topology(6, link={"frame_loss": loss}, link_retry=True, transport="go-back-n"), "all-to-all", 2**18)
        for loss in (0, 1e-9)
    )
    assert (watched.time_s, watched.network) == (clean.time_s, clean.network)
