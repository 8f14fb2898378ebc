"""Merged files, engines' folders, and ranks whose recordings begin at different times."""

import pytest
from profiler_traces import NCCL_ALL_REDUCE, NCCL_SEND_RECV, Profile, found, graph, layer, record, warned

import fabricsim as fs
from fabricsim.api.traces import import_trace
from fabricsim.traces.files import load_trace


def all_reduce(duration, elements=8, ranks=2):
    return NCCL_ALL_REDUCE, duration, record("allreduce", elements, range(ranks))


def step(rank, start=1000, world_size=2):
    """Rank 1's GEMM takes 300 us, and the others wait for it."""
    gemm_us = 300 if rank == 1 else 100
    kernels = ("gemm", gemm_us), all_reduce(320 - gemm_us, ranks=world_size), ("norm", 10)
    return graph(*kernels, rank=rank, world_size=world_size, start=start)


def merged(profiles, host_pid, gpu_pid):
    events = [
        event | {"pid": (gpu_pid if event["cat"] == "kernel" else host_pid)(rank)}
        for rank, profile in profiles
        for event in profile.events
    ]
    return profiles[0][1].data | {"traceEvents": events}


def replayed_us(summary):
    """With collectives that take about a microsecond."""
    return fs.run("sue-72", summary.workload, set={"library": "ideal"}).time_s * 1e6


def gemms_us(summary):
    programs = {rank: each for each in load_trace(summary.path).programs for rank in each.ranks}
    return [programs[rank].blocks[0].ops[0].time_ns / 1000 for rank in sorted(programs)]


@pytest.mark.parametrize(
    ("host_pid", "gpu_pid"),
    [
        ("[TP0{}] 500".format, "[TP0{}] 0".format),
        ("[TP0{0}-DP0{0}-EP0{0}] 50{0}".format, "[TP0{0}-DP0{0}-EP0{0}] {0}".format),
        ("[TP00-PP0{}] 500".format, "[TP00-PP0{}] 0".format),
        ("rank {}".format, "rank {}".format),
        ("50{}".format, int),
        (lambda rank: 10**8 * rank + 500, lambda rank: 10**8 * rank),
    ],
)
def test_a_merged_file_gives_each_rank_its_own_events(host_pid, gpu_pid, imported):
    summary, *_ = imported(merged([(rank, step(rank)) for rank in range(2)], host_pid, gpu_pid))
    assert (summary.ranks, summary.kernels, found(summary)) == (2, 2, [("all_reduce", 16, 2)])
    assert gemms_us(summary) == [100, 300]
    assert replayed_us(summary) == pytest.approx(310, abs=3)


@pytest.mark.parametrize("pids", [("[TP0{}] 9".format, "[TP0{}] 0".format), ("50{}".format, int)])
def test_eight_merged_ranks_with_host_events_give_one_collective(pids, imported):
    summary, *_ = imported(merged([(rank, layer(rank, 8)) for rank in range(8)], *pids))
    assert (summary.kernels, found(summary)) == (2, [("all_reduce", 2**21, 8)])


def test_of_merged_replicas_the_first_is_taken(imported):
    def pid(number):
        return f"[TP0{number % 2}-DP0{number // 2}] 0"

    summary, *_ = imported(merged([(number, step(number % 2)) for number in (3, 2, 1, 0)], pid, pid))
    assert (gemms_us(summary), warned(summary, "first replica")) == ([100, 300], True)


def test_a_folder_with_the_front_end_and_a_merged_copy(write, tmp_path):
    for rank in range(2):
        write(f"job/1.5-TP-{rank}.trace.json", step(rank).data)
    pid = "[TP0{}] 0".format
    write("job/merged-1.5.trace.json", merged([(rank, step(rank)) for rank in range(2)], pid, pid))
    write("job/async_llm.json", {"traceEvents": Profile().event("python_function", "loop", 0, 9).events})
    for given in (tmp_path / "job", tmp_path / "job/*.json"):
        summary = import_trace(given, tmp_path / "t.json")
        assert gemms_us(summary) == [100, 300]
        assert warned(summary, "async_llm.json holds no GPU work")
        assert warned(summary, "merged-1.5.trace.json merges")


def test_stages_are_joined_in_the_order_in_which_they_ran(write, tmp_path):
    for rank in range(2):
        write(f"job/1.5-TP-{rank}-EXTEND.trace.json", step(rank).data)
        decode = graph(("gemv", 30), all_reduce(20, 4), rank=rank, world_size=2, start=9e6)
        write(f"job/1.5-TP-{rank}-DECODE.trace.json", decode.data)
    summary = import_trace(tmp_path / "job", tmp_path / "t.json")
    assert (summary.kernels, found(summary)) == (3, [("all_reduce", 16, 2), ("all_reduce", 8, 2)])
    assert (replayed_us(summary), warned(summary, "'*DECODE*'")) == (pytest.approx(340, abs=6), True)
    assert import_trace(tmp_path / "job/*DECODE*", tmp_path / "t.json").kernels == 1
    (tmp_path / "job/1.5-TP-1-DECODE.trace.json").unlink()
    with pytest.raises(fs.InputError, match=r"rank 1 does not have the same stages.*'\*EXTEND\*'"):
        import_trace(tmp_path / "job", tmp_path / "t.json")


def test_two_replicas_in_a_folder_are_refused_with_the_pattern_for_one(write, tmp_path):
    for replica in range(2):
        write(f"job/dp{replica}_tp0_rank0.json", step(0).data)
    with pytest.raises(fs.InputError, match=r"'\*dp0\*'"):
        import_trace(tmp_path / "job", tmp_path / "t.json")


@pytest.mark.parametrize("start", [10, 107])
def test_a_kernel_launched_before_the_recording_keeps_its_time(start, imported):
    profile = Profile().op("nccl:all_to_all", 100, 20, [[4096]], ["float"])
    profile.runtime("cudaEventRecord", 101).kernel(NCCL_SEND_RECV, 170, 30, launch=105)
    profile.event("kernel", NCCL_SEND_RECV, start, 50, 7, {"device": 0, "stream": 7, "correlation": 1})
    summary, *_ = imported(profile)
    assert (summary.kernel_time_s, found(summary)) == (50e-6, [("all_to_all", 16384, 4)])
    assert warned(summary, "before the recording began")


def late_pair(skew_us=0):
    """Rank 1 starts 900 us late. Its clock is ahead by `skew_us`."""
    return [
        graph(("gemm", 100), all_reduce(wait_us), ("gemm", 100), rank=rank, world_size=2, start=start)
        for rank, (start, wait_us) in enumerate([(1000, 920), (1900 + skew_us, 20)])
    ]


@pytest.mark.parametrize("skew_us", [0, 5e6, -400])
def test_a_rank_that_starts_late_holds_the_others_up_whatever_its_clock(skew_us, imported):
    summary, *_ = imported(*late_pair(skew_us))
    assert replayed_us(summary) == pytest.approx(1100, abs=3)
    assert warned(summary, "rank 1 starts 900 us after")
    assert warned(summary, "clocks disagree") == bool(skew_us)
    assert replayed_us(imported(*late_pair(skew_us), host_gaps=False)[0]) == pytest.approx(200, abs=3)


def test_each_file_counts_from_its_own_base_time(imported):
    first, second = (graph(("gemm", 1000), rank=rank, world_size=2).data for rank in range(2))
    summary, *_ = imported({"baseTimeNanoseconds": 10**18} | first, second | {"baseTimeNanoseconds": 10**18 + 400_000})
    assert replayed_us(summary) == pytest.approx(1400)
    summary, *_ = imported(first, second | {"baseTimeNanoseconds": 10**18})
    assert (replayed_us(summary), warned(summary, "every rank starts at 0")) == (pytest.approx(1000), True)


def test_collectives_from_before_another_ranks_recording_are_not_matched(imported):
    shared = ("gemm", 100), all_reduce(20, 16), ("gemm", 70), all_reduce(20, 32)
    summary, *_ = imported(
        graph(all_reduce(50), *shared, world_size=2), graph(*shared, rank=1, world_size=2, start=1050)
    )
    assert found(summary) == [("all_reduce", 32, 2), ("all_reduce", 64, 2)]
    assert replayed_us(summary) == pytest.approx(220, abs=6)


def test_a_clock_that_is_off_by_one_layer_drops_no_collective(imported):
    layers = [("gemm", 80), all_reduce(20)] * 4
    summary, *_ = imported(graph(*layers, world_size=2), graph(*layers, rank=1, world_size=2, start=1100))
    assert (len(summary.collectives), replayed_us(summary)) == (4, pytest.approx(320, abs=8))


def test_servers_whose_gpus_share_a_pid_are_refused_and_one_process_draws_a_warning(write, tmp_path):
    ranks = [(rank, step(rank, world_size=4)) for rank in range(4)]
    with pytest.raises(fs.InputError, match="4 ranks are mixed"):
        import_trace(write("m.json", merged(ranks, lambda r: 100 + r, lambda r: r % 2)), tmp_path / "t.json")
    summary = import_trace(write("m.json", merged(ranks, lambda _: 100, lambda _: 0)), tmp_path / "t.json")
    assert warned(summary, "two at a time")
