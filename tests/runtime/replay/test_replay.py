"""Replay, worked by hand: links carry 1 byte a nanosecond with no headers, and a path takes 2 us."""

import json

import pytest

import fabricsim as fs
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.errors import InputError, SimulationError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_scenario

TOPOLOGY = {
    "gpus": 4,
    "fabric": {
        "link": {"rate": "1 GB/s", "latency": "1 us"},
        "framing": {"overhead": "0 B", "max_payload": "1000 B"},
        "transport": "none",
        "flow_control": "none",
    },
}


def kernel(us, **keys):
    return {"kind": "kernel", "time_ns": us * 1000, **keys}


def collective(op="all_reduce", size=40_000, **keys):
    return {"kind": "collective", "op": op, "bytes": size, **keys}


def transfer(kind, peer, size=10_000, **keys):
    return {"kind": kind, "peer": peer, "bytes": size, **keys}


def trace(programs, ranks=4, repeat=1, **keys):
    listed = [{"ranks": some, "blocks": [{"repeat": repeat, "ops": ops}]} for some, ops in programs.items()]
    return {"format": 1, "ranks": ranks, "programs": listed, **keys}


@pytest.fixture(params=["fast", "tables", "packet"])
def replay(request, write):
    def run(content, **keys):
        workload = {"kind": "replay", "trace": write("t.trace.json", content), "library": "ideal"} | keys
        options = RunOptions("packet" if request.param == "packet" else "fast", tables_only=request.param == "tables")
        result = simulate(load_scenario(TOPOLOGY, workload), options)
        assert result.fidelity == options.fidelity
        assert sum(result.breakdown_s.values()) == pytest.approx(result.time_s, rel=1e-12)
        return result

    return run


def assert_us(result, total, **parts):
    found = {part: seconds * 1e6 for part, seconds in result.breakdown_s.items() if seconds}
    assert (result.time_s * 1e6, found) == (pytest.approx(total, rel=0.005), pytest.approx(parts, rel=0.005))


@pytest.mark.parametrize(
    ("algorithm", "wire_us", "sent_bytes"),
    [("ring", 6 * (10 + 2), 60_000), ("two-shot", 2 * (30 + 2), 60_000), ("one-shot", 120 + 2, 120_000)],
)
def test_all_reduce(replay, algorithm, wire_us, sent_bytes):
    result = replay(trace({"0-3": [kernel(5), collective(), kernel(1)]}, repeat=3), algorithm=algorithm)
    assert_us(result, 3 * (6 + wire_us), compute=18, wire=3 * wire_us)
    assert result.network.payload_bytes == result.network.delivered_bytes == 3 * 4 * sent_bytes
    assert result.tables["collectives"]["algorithm"].tolist() == [algorithm] * 3
    assert result.tables["links"]["wire_bytes"].tolist() == [3 * sent_bytes] * 8


def test_launch_and_host_gaps_are_parts_of_their_own(replay):
    ops = [kernel(5, gap_ns=2000), collective(gap_ns=1000)]
    result = replay(trace({"0-3": ops}), algorithm="ring", library={"extends": "ideal", "launch": "4 us"})
    assert_us(result, 84, compute=5, host=3, library=4, wire=72)
    assert result.tables["timeline"]["start_s"] * 1e6 == pytest.approx([2, 8])
    assert result.tables["timeline"]["end_s"] * 1e6 == pytest.approx([7, 84])


def test_a_slow_rank_makes_the_others_wait(replay):
    programs = {"0": [kernel(400), collective(size=20_000)], "1": [collective(size=20_000)]}
    result = replay(trace(programs, ranks=2), algorithm="one-shot")
    assert result.time_s * 1e6 == pytest.approx(422, rel=0.005)
    assert result.breakdown_s["waiting"] * 1e6 == pytest.approx(200, rel=0.01)


@pytest.mark.parametrize(("hiding_us", "exposed_us"), [(50, 22), (100, 0)])
def test_a_kernel_on_another_stream_hides_a_collective(replay, hiding_us, exposed_us):
    ops = [
        kernel(10, id="first"),
        collective(stream=1, id="sum", after=["first"]),
        kernel(hiding_us),
        kernel(5, after=["sum"]),
    ]
    result = replay(trace({"0-3": ops}, repeat=2), algorithm="ring")
    wire = {"wire": 2 * exposed_us} if exposed_us else {}
    assert_us(result, 2 * (15 + hiding_us + exposed_us), compute=2 * (15 + hiding_us), **wire)


def test_disjoint_groups_run_side_by_side(replay):
    content = trace({"0-3": [collective(group="tp")]}, groups={"tp": [[0, 1], [2, 3]]})
    assert_us(replay(content, algorithm="one-shot"), 42, wire=42)


def test_a_pipeline_of_sends_and_receives(replay):
    stage = [transfer("recv", -1, relative=True), kernel(20), transfer("send", 1, relative=True)]
    programs = {"0": stage[1:], "1-2": stage, "3": stage[:2]}
    assert replay(trace(programs)).time_s * 1e6 == pytest.approx(4 * 20 + 3 * 12, rel=0.005)


def test_a_send_does_not_wait_for_its_receive(replay):
    programs = {"0": [transfer("send", 1), kernel(95)], "1": [kernel(100), transfer("recv", 0)]}
    assert replay(trace(programs, ranks=2)).time_s * 1e6 == pytest.approx(105, rel=0.005)


def test_recorded_uneven_traffic(replay):
    programs = {"0": [collective("all_to_all", bytes_to=[0] * 4)]}
    programs["1-3"] = [collective("all_to_all", bytes_to=[50_000, 0, 0, 0])]
    assert replay(trace(programs)).time_s * 1e6 == pytest.approx(152, rel=0.01)


@pytest.mark.parametrize(("top_groups", "copies"), [(1, 1), (2, 2)])
def test_a_token_goes_to_no_more_groups_than_the_trace_allows(replay, top_groups, copies):
    """Each rank is a group, and gets a token once however many of its experts want it. A quarter stay at home."""
    experts = {"tokens": 400, "top_k": 8, "count": 32, "token_bytes": 100, "groups": 4, "top_groups": top_groups}
    result = replay(trace({"0-3": [collective("dispatch", 0, experts=experts)]}), algorithm="one-sided")
    assert result.network.payload_bytes == pytest.approx(4 * 400 * 100 * copies * 3 / 4, rel=0.06)


def test_groups_of_experts_need_their_limit(replay):
    experts = {"tokens": 4, "top_k": 2, "count": 32, "token_bytes": 100, "groups": 4}
    with pytest.raises(InputError, match=r"groups.*needs `top_groups`"):
        replay(trace({"0-3": [collective("dispatch", 0, experts=experts)]}))


@pytest.mark.parametrize(("op", "unused"), [("all_reduce", False), ("all_to_all", True)])
def test_an_algorithm_that_runs_nothing_draws_a_warning(replay, op, unused):
    warnings = replay(trace({"0-3": [collective(op)]}), algorithm="tree").warnings
    assert any("tree can run none" in each for each in warnings) == unused


def test_a_replay_that_outlasts_the_clock_is_refused(write):
    """Each all-reduce sends 2^40 B over a link, in 1,100 s, and 2^63 ps hold 8,388 of them."""

    def time_s(repeat):
        path = write("t.trace.json", trace({"0-1": [collective(size=2**40)]}, ranks=2, repeat=repeat))
        return fs.run(TOPOLOGY, {"kind": "replay", "trace": path, "library": "ideal"}).time_s

    assert time_s(8000) == pytest.approx(8000 * 2**40 / 1e9, rel=0.01)
    with pytest.raises(SimulationError, match="106 simulated days") as refusal:
        time_s(9000)
    assert isinstance(refusal.value, fs.InputError)


def test_expert_keys_draw_a_warning_where_nothing_is_routed(replay):
    assert any("do nothing" in each for each in replay(trace({"0-3": [collective()]}), skew=1).warnings)


def test_contention_goes_through_packets_if_it_can_and_else_through_an_episode(write):
    def run(size, fidelity=None):
        receives = [transfer("recv", peer, size, stream=peer) for peer in (1, 2)]
        path = write("t.trace.json", trace({"0": receives, "1-2": [transfer("send", 0, size)]}, ranks=3))
        return simulate(load_scenario("roce-256", path, {"gpus": 3}), RunOptions(fidelity))

    # Too large to be cheap, so the tables are tried first.
    short, long = run(2 * 10**9), run(10**12)
    assert short.time_s == run(2 * 10**9, "packet").time_s
    # The receiver takes 450 GB/s, less headers.
    assert 1 < long.time_s / (2 * 10**12 / 450e9) < 1.15
    assert long.sections["fast"]["method"] == "tables"


def test_a_deadlock_says_who_waits_for_whom(replay):
    programs = {"0": [transfer("recv", 1), transfer("send", 1)], "1": [transfer("recv", 0), transfer("send", 0)]}
    with pytest.raises(SimulationError, match=r"(?s)rank 1 waits in send_recv .* for rank 0") as caught:
        replay(trace(programs, ranks=2))
    assert "rank 0 waits in send_recv" in str(caught.value)


def test_a_rank_that_skips_a_collective_is_named(replay):
    with pytest.raises(SimulationError, match=r"rank 0 waits in layer sum .* for rank 3"):
        replay(trace({"0-2": [collective(name="layer sum")], "3": [kernel(1)]}))


def test_collectives_in_different_orders_are_refused(replay):
    with pytest.raises(InputError, match="collective 1 of group 'all ranks' is barrier on rank 3 but all_reduce"):
        replay(trace({"0-2": [collective()], "3": [collective("barrier")]}))


def test_an_empty_trace_takes_no_time_and_keeps_its_notes(replay):
    result = replay(trace({"0-3": []}, source={"gpu": "A100", "details": {"assumed": ["bf16"]}}))
    assert result.time_s == 0
    unscaled = "kernel times are those of A100, not of h100-sxm; `scale_kernels: true` scales them"
    assert result.warnings == ["the trace: bf16", unscaled]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (trace({"0-7": [kernel(1)]}, ranks=8), "too few for the 8 ranks"),
        (trace({"0-3": [kernel(1)] * 30}, repeat=10**6), "30,000,000 ops"),
        (trace({"0-3": [kernel(10**10)]}, repeat=10**6), "check their unit"),
    ],
)
def test_a_trace_that_does_not_fit_is_refused(replay, content, message):
    with pytest.raises(InputError, match=message):
        replay(content)


@pytest.fixture
def run_experts(cli, write):
    experts = {"tokens": 64, "top_k": 4, "count": 32, "token_bytes": 7392}
    ops = [collective("dispatch", experts=experts), kernel(20), collective("combine", experts=experts)]
    write("moe.trace.json", trace({"0-15": ops}, ranks=16, repeat=60))
    workload = write("moe.yaml", {"kind": "replay", "trace": "moe.trace.json", "skew": 0.5})

    def run(*options):
        status, out, _ = cli("run", "sue-256", workload, "--set", "gpus=16", "--json", *options)
        assert status == 0
        return out

    return run


def test_same_seed_same_bytes_from_a_cold_cache_or_a_warm_one(run_experts, tmp_path, monkeypatch):
    monkeypatch.setenv("FABRICSIM_FAST_CACHE", str(tmp_path / "first"))
    cold = run_experts("--seed", 1)
    assert run_experts("--seed", 1) == cold
    monkeypatch.setenv("FABRICSIM_FAST_CACHE", str(tmp_path / "warmed by another run"))
    assert run_experts("--seed", 2) != cold
    assert run_experts("--seed", 1) == cold


def test_audit_reports_the_error_that_a_packet_run_shows(run_experts):
    fast, packet = json.loads(run_experts("--audit")), json.loads(run_experts("--fidelity", "packet"))
    assert (fast["fidelity"], packet["fidelity"]) == ("fast", "packet")
    rows = fast["audit"]["operations"]
    assert sorted(row["op"] for row in rows) == ["combine"] * 4 + ["dispatch"] * 4
    assert all(row["error"] == pytest.approx(row["fast_s"] / row["packet_s"] - 1) for row in rows)
    assert 0 < abs(fast["audit"]["worst_error"]) < 0.05
    assert fast["time_s"] == pytest.approx(packet["time_s"], rel=0.05)
    assert fast["network"]["payload_bytes"] == pytest.approx(packet["network"]["payload_bytes"], rel=0.002)
    (step,) = fast["audit"]["steps"]
    assert (step["fast_s"], step["packet_s"]) == (fast["time_s"], packet["time_s"])


def test_ranks_that_disagree_on_a_size_draw_a_warning(replay):
    agreed = replay(trace({"0-1": [collective()], "2-3": [kernel(0), collective()]}))
    unlike = replay(trace({"0-1": [collective()], "2-3": [collective(size=8)]}))
    assert (agreed.warnings, unlike.time_s) == ([], agreed.time_s)
    assert "different sizes to 1 of the trace's operations" in unlike.warnings[0]


@pytest.mark.parametrize(("peer", "relative"), [(1, False), (4, False), (-1, False), (0, True), (-1, True), (3, True)])
def test_a_peer_must_be_another_rank_for_all_that_run_the_op(write, peer, relative):
    content = trace({"0-1": [transfer("send", peer, relative=relative)], "2-3": []})
    with pytest.raises(InputError, match="peer: must be another rank below 4"):
        fs.run(TOPOLOGY, write("t.trace.json", content))
