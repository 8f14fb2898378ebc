"""What must hold however a step is run: fast-forwarded or not, evaluated or executed, served or replayed."""

import itertools
from functools import partial

import numpy as np
import pytest

from fabricsim.network.fast import loss
from fabricsim.program import runner
from fabricsim.program.evaluate import Evaluation
from fabricsim.program.program import Kernel
from fabricsim.program.runner import Runner
from fabricsim.runtime.serving import pipeline
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_scenario

SLOW = {"fabric.link.rate": "20 Gb/s"}
RELIABLE = {"fabric.transport": {"kind": "go-back-n", "timeout": "300 us"}}
EAGER = {"graphs": False, "launch_time": "12 us", "kernel_gap": "1 us"}
DEEP = {"layers": 12}
MODES = {
    "dense": ("dense", {"parallel": {"tp": 4}}),
    "eager": ("dense", {"parallel": {"tp": 2}, "engine": EAGER}),
    "eager and host-bound": ("moe", {"parallel": {"ep": 2}, "engine": EAGER | {"launch_time": "90 us"}}),
    "eager micro-batches": (
        "dense",
        {"parallel": {"tp": 4, "micro_batches": 2}, "engine": EAGER | {"launch_time": "30 us"}},
    ),
    "micro-batches": ("dense", {"parallel": {"tp": 2, "micro_batches": 2}, "set": SLOW}),
    "sharing the GPU": ("dense", {"parallel": {"tp": 2, "micro_batches": 2}, "engine": {"collective_share": 0.3}}),
    "tiles": ("dense", {"parallel": {"tp": 4}, "overlap": "tile", "set": SLOW}),
    "experts": ("moe", {"parallel": {"ep": 4}, "skew": 1, "set": SLOW}),
    "experts in micro-batches": ("moe", {"parallel": {"tp": 2, "ep": 8, "micro_batches": 2}, "skew": 1}),
    "experts in tiles": ("latent", {"parallel": {"ep": 4}, "overlap": "tile", "skew": 1, "set": SLOW}),
    "split experts": ("moe", {"parallel": {"tp": 4, "ep": 2}, "skew": 1}),
    "stragglers": ("windowed", {"parallel": {"tp": 4}, "stragglers": {"jitter": 0.2, "gpus": [2]}}),
    "pipeline": ("moe", {"parallel": {"tp": 2, "ep": 4, "pp": 2}}),
}
DISTURBED = {
    "planning ahead": ("dense", {"engine": {"schedule_ahead": True}, "cache_mb": 12}),
    "preemption": ("dense", {"cache_mb": 12}),
    "rebalancing": ("moe", {"parallel": {"ep": 4}, "skew": 1, "redundant_experts": 4, "rebalance_steps": 70}),
    "transfers": ("dense", {"parallel": {"tp": 2}, "prefill": {"replicas": 3}, "set": SLOW}),
    "loss": ("dense", {"parallel": {"tp": 2}, "set": RELIABLE | {"fabric.link.frame_loss": 1e-3}}),
    "loss among experts": ("moe", {"parallel": {"ep": 4}, "set": RELIABLE | {"fabric.link.frame_loss": 1e-3}}),
    "faults": (
        "dense",
        {
            "parallel": {"tp": 2},
            "set": RELIABLE
            | {
                "faults": [
                    {"kind": "slow", "node": "gpu1", "rate": "10 Gb/s", "at": "9 ms", "duration": "20 ms"},
                    {"node": "gpu0", "at": "50 ms", "duration": "2 ms"},
                    {"kind": "corrupt", "link": ["gpu0", "switch0"], "at": "70 ms", "skip_frames": 900},
                ]
            },
        },
    ),
}


@pytest.fixture(autouse=True)
def short_loss_samples(monkeypatch):
    """Nothing here depends on how exactly the loss penalty is known."""
    monkeypatch.setattr(loss, "_MOST_REPEATS", 128)


@pytest.mark.parametrize("mode", MODES | DISTURBED)
def test_fast_forwarding_changes_nothing(serve, monkeypatch, mode):
    model, keys = (MODES | DISTURBED)[mode]
    longest = 20 if mode == "pipeline" else 200
    requests = {"count": 12, "rate": "200/s", "prompt_tokens": {"max": 700}, "output_tokens": {"max": longest}}
    skipping = serve(model, requests=requests, **keys)
    monkeypatch.setattr(pipeline, "MAX_FAST_FORWARD", 1)
    stepping = serve(model, requests=requests, **keys)
    if mode != "pipeline":
        assert len(skipping.tables["timeline"]["kind"]) < len(stepping.tables["timeline"]["kind"]) / 2
    # Where steps meet transfers, a fast-forward is paced by the length of its first step, single steps by their own.
    near = partial(pytest.approx, rel=1e-3 if mode == "transfers" else 1e-9, nan_ok=True)
    for column in ("latency_s", "itl_max_s"):
        assert skipping.tables["requests"][column] == near(stepping.tables["requests"][column])
    assert skipping.breakdown_s == near(stepping.breakdown_s)
    assert skipping.sections["serving"]["itl_s"] == near(stepping.sections["serving"]["itl_s"])
    assert skipping.network.wire_bytes == pytest.approx(stepping.network.wire_bytes, rel=1e-9)


@pytest.mark.parametrize("mode", MODES)
def test_the_evaluator_and_the_executor_agree(serve, monkeypatch, mode):
    model, keys = MODES[mode]
    keys = keys | {
        "requests": {"count": 1 if mode == "pipeline" else 7, "prompt_tokens": {"max": 300}, "output_tokens": 6}
    }
    evaluated = serve(model, shape=DEEP, timeline_ranks=[1], **keys)
    monkeypatch.setattr(Runner, "_evaluate", lambda *_: iter(()))
    executed = serve(model, shape=DEEP, timeline_ranks=[1], **keys)
    assert evaluated.time_s == pytest.approx(executed.time_s, rel=0.01)
    assert evaluated.breakdown_s == pytest.approx(executed.breakdown_s, abs=0.05 * executed.time_s)
    assert evaluated.tables["ops"]["end_s"] == pytest.approx(
        executed.tables["ops"]["end_s"], abs=0.01 * executed.time_s
    )
    assert evaluated.network.payload_bytes == pytest.approx(executed.network.payload_bytes, rel=1e-6)


@pytest.mark.parametrize("mode", [mode for mode, (model, _) in MODES.items() if model == "dense"])
def test_skipping_repeats_is_exact(serve, mode):
    """A timeline is recorded with no repeat skipped."""
    model, keys = MODES[mode]
    result = serve(model, shape=DEEP, timeline_ranks="0-1", requests={"count": 1, "output_tokens": 3}, **keys)
    assert result.tables["ops"]["end_s"].max() == pytest.approx(result.time_s, rel=1e-12)


@pytest.mark.parametrize("mode", MODES)
def test_every_step_is_as_long_with_no_repeat_skipped(serve, monkeypatch, mode):
    evaluated = []

    def keep(filled, timings, draws):
        evaluated.append((filled.form.ranks, Evaluation(filled, timings, draws)))
        return evaluated[-1][1]

    monkeypatch.setattr(runner, "Evaluation", keep)
    model, keys = MODES[mode]
    serve(model, shape=DEEP, **keys)
    assert evaluated
    for ranks, evaluation in evaluated:
        for draw, length_ps in enumerate(np.diff(evaluation.ends_ps, prepend=0)):
            assert max(evaluation.timeline(rank, draw).ends_ps.max() for rank in range(ranks)) == length_ps


def as_trace(program):
    """Each rank's kernels with their times, and its collectives as a trace gives them."""
    groups, programs = {}, []
    for rank in range(program.ranks):
        ops, known = [], set()
        for block in program.parts[0].blocks:
            for repeat, op in itertools.product(range(block.repeat), block.ops):
                row = {
                    "stream": int(op.stream != "compute"),
                    "id": op.id,
                    "after": sorted(known.intersection(op.after)),
                }
                known.add(op.id)
                if isinstance(op, Kernel):
                    time_ps = np.broadcast_to(op.time_ps, (1, block.repeat, program.ranks))[0, repeat, rank]
                    ops.append(row | {"kind": "kernel", "time_ns": time_ps / 1000})
                    continue
                first, groups[op.channel] = op.operations[0], op.groups
                row |= {"kind": "collective", "op": first.name, "group": op.channel, "bytes": first.size_bytes}
                if routing := first.routing:
                    sizes = {"tokens": routing.tokens, "token_bytes": first.size_bytes}
                    row["experts"] = sizes | {"top_k": routing.top_k, "count": routing.experts}
                ops.append(row)
        programs.append({"ranks": [rank], "blocks": [{"ops": ops}]})
    return {"format": 1, "ranks": program.ranks, "groups": groups, "programs": programs}


@pytest.mark.parametrize("fidelity", [None, "packet"])
@pytest.mark.parametrize(
    ("model", "parallel"), [("dense", {"tp": 4}), ("moe", {"ep": 4}), ("latent", {"tp": 2, "ep": 8})]
)
@pytest.mark.parametrize("overlap", ["none", "micro-batches", "tile"])
def test_serving_one_step_equals_replaying_it(serve, system, write, monkeypatch, model, parallel, overlap, fidelity):
    programs, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda runner, program: programs.append(program) or run(runner, program))
    keys = {"parallel": parallel | {"micro_batches": 2 if overlap == "micro-batches" else 1}}
    keys |= {"overlap": "tile"} if overlap == "tile" else {}
    requests = {"count": 1 if model == "dense" else 4, "prompt_tokens": 512, "output_tokens": 1}
    served = serve(model, shape=DEEP, requests=requests, library="custom", fidelity=fidelity, **keys)
    (program,) = programs
    workload = {"kind": "replay", "trace": write("step.trace.json", as_trace(program)), "library": "custom"}
    replayed = simulate(load_scenario(system, workload), RunOptions(fidelity, tables_only=True))
    assert served.time_s - served.breakdown_s["compute"] > 0.05 * served.time_s
    assert served.time_s == pytest.approx(replayed.time_s, rel=0.01)


def one_long_prompt(write, place, others):
    rows = [f"{8192 if row == place else 4096 if others and row % 2 != place else 1},1" for row in range(8)]
    return {"file": write("r.csv", "\n".join(["prompt_tokens,output_tokens", *rows]))} | dict.fromkeys(
        ("count", "prompt_tokens", "output_tokens")
    )


def test_more_load_never_speeds_up_a_prompt_on_whichever_rank_it_lands(serve, write):
    def ttft_s(place, others):
        result = serve("moe", requests=one_long_prompt(write, place, others), parallel={"ep": 2}, router="round-robin")
        return result.tables["requests"]["ttft_s"][place]

    alone, beside = ([ttft_s(place, others) for place in (0, 1)] for others in (False, True))
    assert alone[0] == pytest.approx(alone[1], rel=0.01) and beside[0] == pytest.approx(beside[1], rel=0.01)
    assert min(beside) > max(alone)


def test_decoding_beside_a_prompt_does_not_dilute_the_prefill_factor(serve, write):
    def step_s(decoding):
        rows = ["0,1,9999"] * decoding + ["0.01,16,1"]
        requests = {"file": write("r.csv", "\n".join(["arrival_s,prompt_tokens,output_tokens", *rows]))}
        requests |= dict.fromkeys(("count", "prompt_tokens", "output_tokens"))
        step = serve(requests=requests, engine={"prefill_factor": 2}).table("timeline").query("prefill_tokens == 16")
        return (step.end_s - step.start_s).iloc[-1]

    assert step_s(0) < step_s(32)


@pytest.mark.parametrize("fidelity", [None, "packet"])
@pytest.mark.parametrize(("model", "tolerance"), [("dense", 1e-9), ("moe", 0.03)])
def test_a_slow_link_costs_the_same_on_any_rank(serve, model, tolerance, fidelity):
    """Every tensor-parallel group uses the network. Experts differ by the router's chance."""
    keys = {"parallel": {"tp": 2, "ep": 4} if model == "moe" else {"tp": 2, "replicas": 2}, "fidelity": fidelity}
    keys["requests"] = {"count": 2, "prompt_tokens": 256, "output_tokens": 1}
    slowed = ({"faults": [{"kind": "slow", "node": f"gpu{gpu}", "rate": "10 Gb/s"}]} for gpu in range(4))
    times_s = [serve(model, set=changes, **keys).time_s for changes in slowed]
    assert times_s == pytest.approx([times_s[0]] * 4, rel=tolerance)
    assert min(times_s) > 5 * serve(model, **keys).time_s


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("fabric.switch.latency", ["100 ns", "1 us", "10 us"]),
        ("fabric.link.rate", ["400 Gb/s", "100 Gb/s", "10 Gb/s"]),
        ("requests.prompt_tokens", [40, 90, 400]),
    ],
)
def test_more_latency_less_bandwidth_or_more_load_is_never_faster(serve, mode, key, values):
    model, keys = MODES[mode]
    runs = (
        serve(model, **keys | {"set": keys.get("set", {}) | {key: value}}, requests={"output_tokens": 3})
        for value in values
    )
    times_s = [run.time_s for run in runs]
    assert times_s == sorted(times_s)


@pytest.mark.parametrize("link_retry", [False, True])
def test_more_loss_is_never_faster_and_has_no_cliff(serve, link_retry):
    def time_s(frame_loss):
        changes = RELIABLE | {"fabric.link.frame_loss": frame_loss, "fabric.link_retry": link_retry}
        return serve(parallel={"tp": 4}, set=changes, requests={"output_tokens": 100}).time_s

    times_s = [time_s(each) for each in (0, 1e-5, 1e-4, 1e-3, 0.005, 0.019, 0.06)]
    assert times_s == sorted(times_s) and times_s[-1] > times_s[0]
    assert time_s(0.02) == pytest.approx(times_s[-2], rel=0.1)
