"""Expert load in a run: one draw for kernels and traffic, recorded counts, and balancing."""

import pytest

import fabricsim as fs
from fabricsim.runtime.serving import ledger
from fabricsim.spec.errors import InputError

PROMPTS = {"count": 4, "prompt_tokens": 512, "output_tokens": 1}
# Three matrices of 1024 x 512 in BF16.
EXPERT_BYTES = 3 * 1024 * 512 * 2


def imbalance(result):
    return result.sections["serving"]["expert_imbalance"]["mean"]


@pytest.fixture
def hot(write):
    """In each of three layers, the two experts of the first rank get half of all rows."""
    return write("counts.csv", "layer,e0,e1,e2,e3,e4,e5,e6,e7\n" + "".join(f"{n},3,3,1,1,1,1,1,1\n" for n in range(3)))


def test_the_seed_draws_the_load(serve):
    runs = [serve("moe", parallel={"ep": 4}, skew=1, seed=seed, requests=PROMPTS) for seed in (0, 1, 2, 0)]
    assert len({run.time_s for run in runs}) == len({imbalance(run) for run in runs}) == 3


@pytest.mark.parametrize("fidelity", [None, "packet"])
def test_kernels_and_traffic_see_the_same_hot_rank(serve, hot, fidelity):
    keys = {"parallel": {"ep": 4}, "requests": PROMPTS, "library": "ideal", "algorithm": "direct"}
    result = serve("moe", expert_load=hot, expert_drift=0, fidelity=fidelity, timeline_ranks="0-3", **keys)
    assert imbalance(result) == pytest.approx(2, rel=0.03)
    kernels = result.table("ops").query("name == 'experts'")
    assert (kernels.end_s - kernels.start_s).groupby(kernels["rank"]).sum().idxmax() == 0
    # A rank answers the other ranks' 3/4 of its rows, and sends the rows of its own quarter of the tokens elsewhere.
    sent = result.table("links").set_index("from").wire_bytes
    assert sent["gpu0"] / sent["gpu1"] == pytest.approx(
        (3 / 4 * 1 / 2 + 1 / 4 * 1 / 2) / (3 / 4 / 6 + 1 / 4 * 5 / 6), rel=0.05
    )


def test_spare_slots_balance_the_load_and_take_memory(serve, hot):
    keys = {"parallel": {"ep": 4}, "requests": PROMPTS, "expert_load": hot, "expert_drift": 0}
    plain, spare, auto = (serve("moe", redundant_experts=count, **keys) for count in (0, 4, "auto"))
    assert imbalance(spare) == pytest.approx(1, abs=0.08) and spare.time_s == auto.time_s < plain.time_s
    weights = [run.sections["serving"]["memory"]["weights_bytes"] for run in (plain, spare)]
    assert weights[1] - weights[0] == 3 * EXPERT_BYTES


def test_one_rank_has_no_use_for_spare_slots(serve):
    plain, spare = (serve("moe", skew=1, redundant_experts=count) for count in (0, 8))
    assert spare.time_s == plain.time_s and any("one rank holds them all" in each for each in spare.warnings)


def test_a_full_timeline_ends_at_one_step_for_all_ranks_and_says_so(serve, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_OP_ROWS", 600)
    result = serve(parallel={"tp": 4}, timeline_ranks=[0, 0, 1, 2, 3], requests={"output_tokens": 100})
    assert result.table("ops")["rank"].value_counts().nunique() == 1
    assert any("`ops` table is full" in each for each in result.warnings)


def test_rebalancing_sends_whole_experts_once_a_period(serve):
    keys = {"parallel": {"ep": 4}, "skew": 1, "expert_drift": 1, "expert_drift_steps": 10, "redundant_experts": 4}
    result = serve(
        "moe", rebalance_steps=50, library="ideal", requests={"prompt_tokens": 1, "output_tokens": 180}, **keys
    )
    assert (result.tables["timeline"]["kind"] == "rebalance").sum() == 3
    moves = result.table("message_sizes").query("`class` == 'weights'")
    experts = 4 * (moves["count"] @ moves.mean_bytes) / EXPERT_BYTES
    assert experts == pytest.approx(round(experts)) and 3 <= experts <= 3 * 3 * 12


def test_hot_experts_lower_the_number_that_a_small_batch_reads(serve):
    shape = {"experts": {"count": 64, "top_k": 2, "width": 4096}}
    even, skewed = (serve("moe", shape=shape, skew=skew, requests={"count": 16}) for skew in (0, 3))
    assert skewed.sections["serving"]["tpot_s"]["mean"] < 0.7 * even.sections["serving"]["tpot_s"]["mean"]


def test_a_file_of_counts_is_found_beside_the_workload(system, workload, write, hot):
    path = write("w.yaml", workload("moe", parallel={"ep": 4}, requests=PROMPTS) | {"expert_load": "counts.csv"})
    assert imbalance(fs.run(system, path)) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"redundant_experts": "many"}, "redundant_experts: must be `auto` or a whole number"),
        ({"overlap": "tile", "parallel": {"micro_batches": 2}}, "overlap: .* set parallel.micro_batches to 1"),
        ({"timeline_ranks": "0,3-1"}, "timeline_ranks: the range '3-1' runs backwards"),
        ({"timeline_ranks": []}, "timeline_ranks: names no rank"),
        ({"timeline_ranks": "0,5"}, "timeline_ranks: no replica runs on GPU 5"),
    ],
)
def test_bad_input_names_its_key(serve, keys, message):
    with pytest.raises(InputError, match=message):
        serve("moe", **keys)
