import pytest

import fabricsim as fs
from fabricsim.api.traces import export_trace

SIZE_BYTES = 2**20


def trace_of(write, *programs):
    programs = [{"ranks": str(rank), "blocks": [{"ops": ops}]} for rank, ops in enumerate(programs)]
    return write("t.trace.json", {"format": 1, "ranks": len(programs), "programs": programs})


def transfer(kind, peer):
    return {"kind": kind, "peer": peer, "bytes": SIZE_BYTES}


@pytest.mark.parametrize("fidelity", ["fast", "packet"])
def test_what_slower_links_add_to_an_exchange_is_wire_time(fidelity, write):
    trace = trace_of(write, *([transfer("send", peer), transfer("recv", peer)] for peer in (1, 0)))
    quick, slow = (
        fs.run("hgx-h100", trace, set={"fabric.link.rate": rate}, fidelity=fidelity) for rate in ("200Gb/s", "20Gb/s")
    )
    assert slow.time_s > 2 * quick.time_s
    assert slow.breakdown_s["wire"] - quick.breakdown_s["wire"] == pytest.approx(slow.time_s - quick.time_s, rel=0.02)
    assert slow.breakdown_s["waiting"] == pytest.approx(0, abs=1e-9)


def test_a_receive_waits_until_its_sender_comes(write):
    trace = trace_of(write, [{"kind": "kernel", "time_ns": 500_000}, transfer("send", 1)], [transfer("recv", 0)])
    # One of the two ranks waits.
    assert fs.run("hgx-h100", trace).breakdown_s["waiting"] == pytest.approx(250e-6, rel=0.02)


@pytest.mark.parametrize(("op", "warns"), [("reduce", 1), ("barrier", 1), ("broadcast", 1), ("all_reduce", 0)])
def test_export_warns_of_ops_that_astra_sim_lacks(op, warns, write, tmp_path):
    ops = [{"kind": "collective", "op": op, "bytes": 64}] * 2
    warnings = export_trace(trace_of(write, ops, ops), tmp_path / "out").warnings
    assert ["ASTRA-sim" in each and op in each for each in warnings] == [True] * warns


@pytest.mark.parametrize("fidelity", ["fast", "packet"])
def test_a_root_that_does_not_wait_for_a_late_member_books_its_sending_as_wire(fidelity, write):
    op = {"kind": "collective", "op": "broadcast", "bytes": SIZE_BYTES}
    trace = trace_of(write, [op], [op | {"gap_ns": 5_000_000}])
    run = fs.run(
        {"gpus": 2, "fabric": {"link": {"rate": "1 GB/s"}}}, trace, set={"library": "ideal"}, fidelity=fidelity
    )
    # One of the two ranks sends.
    assert run.breakdown_s["wire"] == pytest.approx(SIZE_BYTES / 1e9 / 2, rel=0.05)
