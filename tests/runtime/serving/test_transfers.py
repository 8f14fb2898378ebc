"""A prefill pool sends a cache whole, by chunk or by layer."""

import pytest

MODES = ("whole", "chunk", "layer")
# Of the dense model's four layers.
TOKEN_BYTES = 8192


def sent_bytes(result):
    sizes = result.table("message_sizes").query("`class` == 'kv'")
    return (sizes["count"] * sizes["mean_bytes"]).sum()


def ttft_s(result):
    return result.sections["serving"]["ttft_s"]["mean"]


def one_prompt(serve, mode, rate, **keys):
    requests = {"count": 1, "prompt_tokens": 4 * 512, "output_tokens": 2}
    return serve(prefill={}, requests=requests, engine={"cache_transfer": mode}, set={"fabric.link.rate": rate}, **keys)


def prefill_ends_s(result):
    return result.table("timeline").query("kind == 'prefill'")["end_s"].tolist()


@pytest.mark.parametrize("fidelity", [None, "packet"])
@pytest.mark.parametrize(("mode", "share"), [("whole", 1), ("chunk", 1 / 4), ("layer", 1 / 16)])
def test_on_a_fast_link_only_the_last_piece_follows_the_prefill(serve, mode, share, fidelity):
    result = one_prompt(serve, mode, "400 Gb/s", fidelity=fidelity)
    wire_s = share * 2048 * TOKEN_BYTES / 50e9
    assert wire_s < ttft_s(result) - prefill_ends_s(result)[-1] < 1.2 * wire_s + 20e-6


@pytest.mark.parametrize("mode", MODES)
def test_on_a_slow_link_the_backlog_does(serve, mode):
    result = one_prompt(serve, mode, "40 Gb/s")
    ends_s = prefill_ends_s(result)
    start_s = {"whole": ends_s[-1], "chunk": ends_s[0], "layer": 0}[mode]
    whole = one_prompt(serve, "whole", "40 Gb/s")
    assert ttft_s(result) - start_s == pytest.approx(ttft_s(whole) - prefill_ends_s(whole)[-1], rel=0.03)


@pytest.mark.parametrize("model", ["dense", "windowed", "hybrid"])
@pytest.mark.parametrize("strategy", [None, {"kind": "best-of-n", "n": 2}, {"kind": "agent", "context": "move"}])
def test_pieces_add_up_to_the_whole(serve, model, strategy):
    requests = {"count": 3, "concurrency": 1, "prompt_tokens": 1300, "shared_tokens": 600, "output_tokens": 4}
    keys = {"prefill": {"pp": 2}, "requests": requests, "strategy": strategy}
    results = [serve(model, engine={"cache_transfer": mode}, **keys) for mode in MODES]
    assert [sent_bytes(each) for each in results] == pytest.approx([sent_bytes(results[0])] * 3, rel=1e-4)
    assert len({each.sections["serving"]["moved_tokens"] for each in results}) == 1


def test_a_prefill_that_is_sent_in_pieces_queues_until_its_decoding_rank_has_room(serve):
    requests = {"count": 2, "output_tokens": 200}
    keys = {"prefill": {"replicas": 2}, "requests": requests}
    whole, chunk = (
        serve(engine={"cache_transfer": mode, "sequences": 1}, **keys).table("requests") for mode in MODES[:2]
    )
    assert whole["queue_s"].max() == 0
    assert chunk["queue_s"].max() == pytest.approx(chunk["latency_s"].min())
