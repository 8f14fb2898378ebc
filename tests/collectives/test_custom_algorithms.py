"""Algorithms that a user passes from Python. One that copies a built-in must take the built-in's time."""

import itertools

import numpy as np
import pytest
from collective_runs import hardware

import fabricsim as fs
from fabricsim.collectives.operation import Operation
from fabricsim.collectives.planner import make_plan
from fabricsim.collectives.registry import BUILT_IN
from fabricsim.packet.engine import Engine
from fabricsim.spec.algorithm import parse_custom
from fabricsim.spec.library import ALGORITHMS, Library

CHAT = {"kind": "serving", "model": "llama-3.1-8b", "parallel": {"tp": 4}}
CHAT |= {"requests": {"count": 2, "prompt_tokens": 64, "output_tokens": 4}}


def direct(collective):
    """Every operation as the built-in `direct` does it, and all-reduce as `two-shot`."""
    n, op = collective.ranks, collective.op
    src, dst = np.arange(n)[:, None], np.arange(n)
    if op in ("all_reduce", "reduce_scatter"):
        yield collective.add(src, dst, dst, of=n)
    if op in ("all_reduce", "all_gather"):
        yield collective.copy(src, dst, src, of=n)
    if op == "broadcast":
        yield collective.copy(collective.root, dst)
    if op == "reduce":
        yield collective.add(dst, collective.root)
    if op in ("all_to_all", "dispatch", "combine"):
        yield collective.send(src, dst)


def ring(collective):
    n = collective.ranks
    for step in range(2 * (n - 1)):
        move = collective.add if step < n - 1 else collective.copy
        yield [move(rank, (rank + 1) % n, (rank - step) % n, of=n) for rank in range(n)]


def doubling(collective):
    rank = np.arange(collective.ranks)
    if collective.ranks.bit_count() == 1:
        for bit in range(collective.ranks.bit_length() - 1):
            yield collective.add(rank, rank ^ (1 << bit))


def bruck(collective):
    """Data moves 2^k ranks on in step k, if that bit is set in the distance that it has to go."""
    n = collective.ranks
    origin, distance = np.divmod(np.arange(n * n), n)
    for bit in range((n - 1).bit_length()):
        moves = distance >> bit & 1 == 1
        at = (origin + distance % (1 << bit))[moves] % n
        yield collective.send(at, (at + (1 << bit)) % n, origin[moves], (origin + distance)[moves] % n)


def rows(algorithm, op="all_reduce", **keys):
    sizes = {"tokens": 16, "skew": 0.5} if op in ("dispatch", "combine") else {"sizes": "6KiB,6MiB"}
    keys = {"ranks": 6, "library": "ideal"} | sizes | keys
    return fs.collective("sue-72", op=op, algorithm=algorithm, **keys).to_dict()["rows"]


def times_s(*arguments, **keys):
    return [row["time_s"] for row in rows(*arguments, **keys)]


def test_files_can_name_every_built_in():
    assert sorted(each.name for each in BUILT_IN) == sorted(ALGORITHMS)


@pytest.mark.parametrize("fidelity", ["fast", "packet"])
@pytest.mark.parametrize(
    "op", ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all", "dispatch", "combine"]
)
def test_a_copy_of_a_built_in_takes_its_time(op, fidelity):
    built_in = "two-shot" if op == "all_reduce" else "direct"
    own = {"function": direct, "operations": op}
    assert times_s(own, op, fidelity=fidelity) == times_s(built_in, op, fidelity=fidelity)


def test_it_pays_the_protocol_that_it_names():
    keys = {"library": "nccl", "fidelity": "packet", "sizes": "6KiB"}
    (built_in,) = rows("ring", **keys)
    (same,), (other,) = (rows({"function": ring, "protocol": name}, **keys) for name in ("ll", "simple"))
    assert same == built_in | {"algorithm": "custom-ring"}
    assert other["protocol"] == "simple" and other["time_s"] > same["time_s"]


@pytest.mark.parametrize(
    ("function", "op", "steps", "buffers_sent"), [(doubling, "all_reduce", 4, 4), (bruck, "all_to_all", 4, 2)]
)
def test_steps_and_bytes_follow_the_textbook(function, op, steps, buffers_sent):
    given = {"function": function, "operations": op}
    own = parse_custom(given)
    plan = make_plan(Operation(op, tuple(range(16)), 2**20, own), Library(), hardware("sue-72").topology)
    assert (plan.algorithm, plan.steps, plan.sent_bytes) == (function.__name__, steps, 16 * buffers_sent * 2**20)
    keys = {"ranks": 16, "sizes": "1KiB,16MiB"}
    assert times_s(given, op, **keys) == pytest.approx(times_s(given, op, fidelity="packet", **keys), rel=0.03)


def test_a_pipelined_chain_overlaps_its_hops():
    def chain(collective):
        for rank in range(collective.ranks - 1):
            yield collective.copy(rank, rank + 1)

    own = {"function": chain, "operations": "broadcast"}
    (whole,), (chunked,) = (times_s(own | {"pipelined": on}, "broadcast", sizes="64MiB") for on in (False, True))
    (one_hop,) = times_s("direct", "broadcast", sizes="64MiB", ranks=2)
    assert whole == pytest.approx(5 * one_hop, rel=0.02)
    assert chunked < 1.5 * one_hop


@pytest.mark.parametrize("fidelity", ["fast", "packet"])
def test_serving_uses_it(fidelity):
    def time_s(algorithm):
        return fs.run("hgx-h100", CHAT | {"algorithm": algorithm, "library": "ideal"}, fidelity=fidelity).time_s

    assert time_s(direct) == time_s("two-shot") != time_s(ring)


def test_replay_uses_it_for_the_operations_that_it_fits():
    table = fs.run("hgx-h100", "llama-70b-decode", set={"algorithm": doubling}).table("collectives")
    assert set(table[table["op"] == "all_reduce"]["algorithm"]) == {"doubling"}
    assert "doubling" not in set(table[table["op"] != "all_reduce"]["algorithm"])


def test_a_sweep_sends_it_to_workers_and_tells_namesakes_apart(tmp_path):
    def renamed(function):
        def mine(collective):
            yield from function(collective)

        return mine

    vary = {"algorithm": ["two-shot", renamed(direct), renamed(ring)]}
    points = fs.sweep("hgx-h100", CHAT | {"library": "ideal"}, vary, jobs=2, out=tmp_path).to_dict()["points"]
    assert [point["set"]["algorithm"] for point in points] == ["two-shot", "mine()", "mine() #2"]
    built_in, same, other = (point["result"]["time_s"] for point in points)
    assert built_in == same != other
    fs.sweep("hgx-h100", CHAT | {"library": "ideal"}, vary, jobs=1, out=tmp_path)
    assert len(list((tmp_path / "points").iterdir())) == 3


@pytest.mark.parametrize(("op", "other"), [("all_reduce", doubling), ("dispatch", bruck)])
def test_the_cache_is_warm_for_the_same_steps_and_never_stale(op, other, monkeypatch):
    chosen = [direct]
    own, keys = {"function": lambda collective: chosen[0](collective), "operations": op}, {"ranks": 64}
    first = times_s(own, op, **keys)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "advance", lambda *_: pytest.fail("packets ran again"))
        assert times_s(own, op, **keys) == first
    chosen[0] = other
    assert times_s(own, op, **keys) == times_s({"function": other, "operations": op}, op, **keys) != first


def steps(*moves):
    def mine(collective):
        for move in moves:
            yield move(collective)

    return mine


def never_ends(collective):
    yield from itertools.repeat([])


ALL = np.arange(4)
TO_ALL = ALL[:, None], ALL


@pytest.mark.parametrize(
    ("op", "function", "message"),
    [
        ("all_reduce", steps(lambda c: c.add(ALL, ALL ^ 1)), "rank 0 ends with rank 2's data not at all"),
        ("all_reduce", steps(*[lambda c: c.add(*TO_ALL)] * 2), "rank 0 ends with rank 0's data 4 times"),
        ("all_reduce", steps(lambda c: c.add(*TO_ALL, 0, of=2)), "from 0.5 to 1 of its buffer"),
        ("all_reduce", steps(lambda c: c.copy(*TO_ALL)), "rank 0's data not at all; it should have that once"),
        ("all_gather", steps(lambda c: c.add(*TO_ALL, ALL[:, None], of=4)), "once; it should not have that"),
        ("reduce_scatter", steps(lambda c: c.add(*TO_ALL, 3 - ALL, of=4)), "from 0 to 0.25 of its buffer, rank 0"),
        ("broadcast", steps(lambda c: c.copy([0, 1, 2], [1, 2, 3])), "rank 2 ends with rank 0's data not at all"),
        ("reduce", steps(lambda c: c.add(ALL, 1)), "rank 0 ends with rank 1's data not at all"),
        ("all_to_all", steps(lambda c: c.send(ALL, ALL ^ 1)), "rank 0 for rank 2 ends on rank 0"),
        ("all_to_all", steps(lambda c: c.send(1, 2, origin=0)), "in step 1, rank 1 sends .* while rank 0 holds it"),
        ("all_to_all", steps(lambda c: c.send(0, [1, 2], target=1)), "a second time"),
        ("all_to_all", steps(lambda c: c.add(0, 1)), r"use send\(\)"),
        ("all_reduce", steps(lambda c: c.send(0, 1)), r"use copy\(\) or add\(\)"),
        ("all_reduce", steps(lambda c: c.add(ALL, ALL + 1)), "`dst` is 4; give 0 to 3"),
        ("all_reduce", steps(lambda c: c.add(0, 1, 2, of=2)), "no block 2 of 2"),
        ("all_reduce", steps(lambda c: c.add(0, 1, of=4 / 2)), "`of` must be a whole number"),
        ("all_reduce", steps(lambda c: c.add(ALL, [0, 1])), "do not broadcast"),
        ("all_reduce", steps(lambda c: (0, 1)), "it yielded 0"),
        ("all_reduce", lambda c: [c.add(0, 1)], "must be a generator"),
        ("all_reduce", never_ends, "check that it ends"),
        ("all_reduce", steps(), "yields no step for all_reduce on 4 ranks"),
    ],
)
def test_a_wrong_algorithm_is_refused(op, function, message):
    with pytest.raises(fs.InputError, match=f"^algorithm: .*{message}"):
        rows({"function": function, "operations": op}, op, ranks=4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"function": "os.system"}, "function: must be a generator function, passed from Python"),
        ({"operation": "reduce"}, "operation: unknown key; did you mean 'operations'"),
        ({"operations": ["allreduce"]}, "operations: 'allreduce' is not a choice; did you mean 'all_reduce'"),
        ({"protocol": "ll12"}, "protocol: nccl has no 'll12' for all_reduce; did you mean 'll128'"),
        ({"pipelined": "no"}, "pipelined: must be True or False"),
        ({"name": 3}, "name: must be text"),
    ],
)
def test_wrong_keys_are_named(keys, message):
    own = {"function": direct} | keys
    with pytest.raises(fs.InputError, match=f"algorithm.{message}"):
        rows(own, library="nccl")
    with pytest.raises(fs.InputError, match=f"algorithm.{message}"):
        fs.run("hgx-h100", CHAT | {"algorithm": own, "library": "nccl"})


def test_a_benchmark_never_times_another_algorithm_in_its_place():
    with pytest.raises(fs.InputError, match="'ours' is for all_reduce; add all_gather"):
        rows({"function": direct, "name": "ours"}, "all_gather")
