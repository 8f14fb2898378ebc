"""Wire formats, packing and trains."""

import pytest
from fabrics import SMALL_LEAF_SPINE, time_ns, topology, traffic
from pytest import approx

STORE = {"access": "store"}

# Payload share in percent at 64, 128, 256, 1024 and 4096 B, from each format's field sizes.
SHARES = {
    "rocev2": (39.5, 56.6, 72.3, 91.3, 97.7),
    "uet": (33.7, 50.4, 67.0, 89.0, 97.0),
    "sue-udp": (45.1, 62.1, 76.6, 92.9, 98.1),
    "sue": (56.1, 71.9, 83.7, 95.3, 98.8),
    "sue-lite": (68.1, 81.0, 89.5, 97.2),
    "sue-t": (53.3, 69.6, 82.1, 92.8, 95.9),
    "esun": (47.8, 64.6, 78.5, 91.6, 95.6),
    "nvlink-header-only": (80.0, 88.9, 94.1, 94.1, 94.1),
    "nvlink": (66.7, 80.0, 88.9, 88.9, 88.9),
}


def wire_bytes(framing, size_bytes, **fabric):
    return traffic(topology(framing=framing, **fabric), "pair", size_bytes).network.wire_bytes


@pytest.mark.parametrize("framing", SHARES)
def test_payload_shares(framing):
    sizes = (64, 128, 256, 1024, 4096)[: len(SHARES[framing])]
    assert [100 * size / wire_bytes(framing, size) for size in sizes] == approx(SHARES[framing], abs=0.051)


@pytest.mark.parametrize(
    ("framing", "size_bytes", "expected_bytes"),
    [
        ("rocev2", 3 * 4096, 3 * (4096 + 82) + 16),  # only the first packet has the RETH
        ("rocev2", 5, 98 + 8),  # padded to 4 B
        ("infiniband", 2 * 4096, 2 * (4096 + 26) + 16),
        ("sue-6", 256, 256 + 42),
        ("sue-lite", 4, 84),  # Ethernet's smallest frame
        ("ualink", 256, 276 + 8),  # (256 + 14) x 640 / 628, and as much more for the response's 8 B
    ],
)
def test_wire_bytes_under_dma(framing, size_bytes, expected_bytes):
    assert wire_bytes(framing, size_bytes) == expected_bytes


@pytest.mark.parametrize(
    ("framing", "store_bytes", "stores", "expected_overhead"),
    [
        ("rocev2", 128, 8, 8 * 98),
        ("nvlink", 32, 8, 8 * 32),
        ("sue", 128, 8, 50 + 12 + 7 * 8),
        ("sue", 256, 16, (50 + 12 + 14 * 8) + (50 + 12)),  # 15 commands and their headers fill 4096 B
        ("sue-t", 32, 32, 2 * (44 + 12 + 15 * 8)),  # at most 16 to a frame
        ({"overhead": "40 B", "max_payload": "4096 B"}, 64, 8, 8 * 40),
    ],
)
def test_every_store_pays_for_its_command(framing, store_bytes, stores, expected_overhead):
    endpoint = STORE | {"store_size": f"{store_bytes} B"}
    assert wire_bytes(framing, stores * store_bytes, endpoint=endpoint) == stores * store_bytes + expected_overhead


def test_shorter_headers_help_small_messages_far_more_than_large():
    def gain(size_bytes):
        system = {"link": {"latency": "0"}, "switch": {"latency": "0", "forwarding": "cut-through"}}
        long, short = (time_ns(topology(16, framing=f, **system), "all-to-all", size_bytes) for f in ("rocev2", "sue"))
        return long / short

    assert gain(64) == approx((64 + 98) / (64 + 50))
    assert gain(4096) == approx((4096 + 98) / (4096 + 50))


@pytest.mark.parametrize("forwarding", ["cut-through", "store-and-forward"])
@pytest.mark.parametrize("framing", ["nvlink", "ualink", "rocev2"])
@pytest.mark.parametrize("size_bytes", [100, 4096 + 1, 100_001])
def test_trains_are_exact_on_an_idle_path(forwarding, framing, size_bytes):
    layout = SMALL_LEAF_SPINE | {"planes": 3}
    system = topology(8, layout=layout, framing=framing, endpoint=STORE, switch={"forwarding": forwarding})
    trains, singles = (traffic(system, "pair", size_bytes, fabric__endpoint__train=t) for t in ("4 KiB", 0))
    assert (trains.time_s, trains.network.wire_bytes) == (singles.time_s, singles.network.wire_bytes)


@pytest.mark.parametrize("pattern", ["all-to-all", "incast", "permutation"])
def test_trains_match_single_packets_under_load(pattern):
    system = topology(
        16, layout=SMALL_LEAF_SPINE, framing="nvlink", endpoint=STORE, flow_control="credit", link_retry=True
    )
    size_bytes = 2**21 if pattern == "permutation" else 2**17
    trains, singles = (traffic(system, pattern, size_bytes, fabric__endpoint__train=t) for t in ("4 KiB", 0))
    assert trains.time_s == approx(singles.time_s, rel=0.02)
    assert trains.network.wire_bytes == singles.network.wire_bytes


def test_acks_and_credits_are_charged_once():
    packets = 64
    system = topology(flow_control="credit", link_retry=True, transport={"kind": "go-back-n", "ack_spacing": "4 KiB"})
    # The receiver returns, for each packet: credits, a link ACK and a transport ACK. The sender
    # acknowledges those 64 B ACKs on the link, once per 2048 B.
    expected = packets * (4160 + 8 + 8 + 64) + packets * 64 // 2048 * 8
    assert traffic(system, "pair", packets * 4096).network.wire_bytes == expected


def test_acks_take_wire_time_from_reverse_traffic():
    plain = time_ns(topology(), "all-to-all", 2**24)
    acked = time_ns(topology(transport={"kind": "go-back-n", "ack_spacing": "4 KiB"}), "all-to-all", 2**24)
    assert acked / plain == approx((4160 + 64) / 4160, rel=1e-3)
