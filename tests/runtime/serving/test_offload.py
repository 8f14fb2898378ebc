"""KV caches over the network that the workload chooses, and in host memory or a store."""

import pytest

import fabricsim as fs

# The small model keeps 8 KiB for each token.
TOKEN_BYTES = 4 * 2 * 4 * 128 * 2
SCALE_OUT = {
    "scale_out": {"link": {"rate": "1 GB/s", "latency": "1 us"}, "framing": {"overhead": "0 B", "max_payload": "4 KiB"}}
}
SPLIT = {"library": "ideal", "prefill": {"tp": 1}, "requests": {"count": 1, "prompt_tokens": 1000, "output_tokens": 2}}


@pytest.mark.parametrize("fidelity", [None, "packet"])
def test_caches_take_the_scale_out_network_inside_a_domain_if_told_to(serve, fidelity):
    inside, outside = (
        serve(set=SCALE_OUT, fidelity=fidelity, cache_network=network, **SPLIT) for network in ("scale-up", "scale-out")
    )
    cache_bytes, links = 1000 * TOKEN_BYTES, outside.table("links")
    assert outside.time_s - inside.time_s == pytest.approx(cache_bytes / 1e9 - cache_bytes / 50e9, rel=0.01)
    assert links[links["from"] == "gpu1"].groupby("network").wire_bytes.sum().to_dict() == pytest.approx(
        {"fabric": 0, "scale_out": cache_bytes}, rel=0.01
    )


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({"cache_network": "scale-out"}, {}, "cache_network: .* has no scale-out network"),
        ({"cache_network": "scale-up"}, SCALE_OUT | {"domain": 1}, "cache_network: .* no scale-up domain of 1 joins"),
        ({"offload": {"to": "store", "ports": 7}}, {}, "offload: a store takes 7 places .* set gpus=9"),
        ({"offload": {"to": "host", "ports": 2}}, {}, "offload.ports: are a store's"),
    ],
)
def test_what_cannot_be_done_is_refused(serve, keys, changes, message):
    with pytest.raises(fs.InputError, match=message):
        serve(set=changes, **SPLIT, **keys)


def waits_between_two_calls(task, context, tokens):
    context = yield task.generate(context, tokens)
    yield task.wait(1)
    return (yield task.generate(context.extend(16), tokens))


def agents(serve, model="dense", **keys):
    """Four in turn, with room for the cache of one, so that each has lost its own when it comes back."""
    requests = {"count": 4, "prompt_tokens": 1008, "output_tokens": 16, "rate": "5/s", "burstiness": 0}
    keys = {"cache_mb": 9.5, "requests": requests, "strategy": waits_between_two_calls} | keys
    return serve(model, engine={"extends": "ideal"}, library="ideal", **keys)


@pytest.mark.parametrize(
    ("offload", "rate_Bps"),
    [({"to": "host", "bandwidth": "2 GB/s"}, 2e9), ("store", 50e9), ({"to": "store", "bandwidth": "1 GB/s"}, 1e9)],
)
def test_an_idle_context_is_read_back_and_not_prefilled_again(serve, offload, rate_Bps):
    without, kept, roomy = agents(serve), agents(serve, offload=offload), agents(serve, cache_mb=100)
    figures = kept.sections["serving"]
    assert figures["prefill_tokens"] == 4 * (1008 + 16) == roomy.sections["serving"]["prefill_tokens"]
    assert without.sections["serving"]["prefill_tokens"] == figures["prefill_tokens"] + figures["moved_tokens"]
    assert figures["offload"]["written_bytes"] == figures["offload"]["peak_bytes"] == 4 * 1024 * TOKEN_BYTES
    assert figures["offload"]["read_bytes"] == figures["moved_tokens"] * TOKEN_BYTES > 3 * 900 * TOKEN_BYTES
    waited_s = (kept.table("requests").latency_s - roomy.table("requests").latency_s).sum()
    assert waited_s == pytest.approx(figures["offload"]["read_bytes"] / rate_Bps, rel=0.05)
    on_fabric = offload != {"to": "host", "bandwidth": "2 GB/s"}
    moved_bytes = figures["offload"]["read_bytes"] + figures["offload"]["written_bytes"]
    assert kept.network.payload_bytes == pytest.approx(moved_bytes * on_fabric, rel=0.001)


def test_offloading_changes_nothing_while_the_gpus_keep_every_context(serve):
    kept, plain = agents(serve, cache_mb=100, offload="host"), agents(serve, cache_mb=100)
    assert kept.sections["serving"]["offload"]["read_bytes"] == 0
    assert kept.table("requests").equals(plain.table("requests"))


def test_a_full_tier_drops_the_contexts_used_longest_ago(serve):
    figures = agents(serve, offload={"to": "host", "capacity": f"{2 * 1024 * TOKEN_BYTES} B"}).sections["serving"]
    assert figures["offload"]["evicted_bytes"] == figures["offload"]["peak_bytes"] == 2 * 1024 * TOKEN_BYTES
    assert 0 < figures["moved_tokens"] <= 2 * 1024


@pytest.mark.parametrize(("to", "read_elsewhere"), [("store", True), ("host", False)])
def test_only_a_store_serves_another_pool(serve, to, read_elsewhere):
    """The decoding GPU has written the first answer, which the prefill pool needs for the second call."""
    figures = agents(serve, cache_mb=100, offload=to, prefill={"tp": 1}).sections["serving"]
    assert figures["offload"]["read_bytes"] == read_elsewhere * 4 * 16 * TOKEN_BYTES


@pytest.mark.parametrize("model", ["hybrid", "windowed"])
@pytest.mark.parametrize("context", ["keep", "move"])
def test_agents_with_fixed_states_under_pressure(serve, model, context):
    strategy = {"kind": "agent", "turns": 2, "subtasks": 2, "plan_tokens": 8, "tool_tokens": 8, "context": context}
    keys = {"strategy": strategy | {"tool_time": "1 s"}, "cache_mb": 6, "parallel": {"replicas": 2}}
    without, kept = (agents(serve, model, **keys, **more).sections["serving"] for more in ({}, {"offload": "store"}))
    assert kept["completed"] == 4 and kept["prefill_tokens"] < without["prefill_tokens"]


@pytest.mark.parametrize(("fidelity", "fault"), [(None, {"crash": True}), ("packet", {})])
def test_a_dead_port_costs_its_copies_and_no_replica(serve, fidelity, fault):
    """The four write at 0, 0.2, 0.4 and 0.6 s, to the two ports in turn, and each comes back a second later."""
    keys = {"offload": {"to": "store", "ports": 2}, "fidelity": fidelity}
    result = agents(serve, set={"faults": [fault | {"node": "gpu6", "at": "0.3 s"}]}, **keys)
    figures = result.sections["serving"]
    assert figures["completed"] == 4 and not result.sections["outages"]
    # Only the first has lost its copy, since the third takes the port that is left.
    found = [figures["offload"][name] / TOKEN_BYTES for name in ("lost_bytes", "unreachable_bytes")]
    assert found == ([1024, 0] if fault else [0, 1024])
    assert result.table("requests").prefill_tokens.tolist() == [1008 + 1024 + 16, 1024, 1024, 1024]
    assert ("faults cost the store" if fault else "faults kept calls from reading") in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("network", "fault", "missed"),
    [
        ("auto", {"node": "gpu7", "at": "0.9 s", "duration": "1 us"}, 0),
        ("auto", {"plane": 0, "at": "0.9 s", "duration": "1 us"}, 0),
        ("auto", {"node": "gpu7", "at": "0.9 s", "duration": "0.2 s"}, 1),
        ("auto", {"node": "gpu0", "at": "0.9 s"}, 4),
        ("scale-out", {"node": "gpu7", "at": "0.9 s"}, 0),
        ("scale-out", {"node": "gpu7", "network": "scale_out", "at": "0.9 s", "duration": "0.4 s"}, 2),
    ],
)
def test_a_store_that_is_cut_off_keeps_its_contexts_for_when_it_is_back(serve, network, fault, missed):
    """The four come back at 1, 1.2, 1.4 and 1.6 s."""
    changes = SCALE_OUT | {"fabric.transport": "selective", "faults": [fault], "cache_network": network}
    result = agents(serve, set=changes, offload="store")
    figures = result.sections["serving"]["offload"]
    assert (figures["lost_bytes"], figures["unreachable_bytes"]) == (0, missed * 1024 * TOKEN_BYTES)
    assert result.table("requests").prefill_tokens.tolist() == [2 * 1024] * missed + [1024] * (4 - missed)


def test_host_figures_are_totals_and_count_the_copies_of_a_replica_that_stops(serve):
    """Each of two replicas has written two contexts by then."""
    keys = {"parallel": {"replicas": 2}, "router": "round-robin", "restart": "10 ms", "offload": "host"}
    result = agents(serve, set={"faults": [{"node": "gpu0", "crash": True, "at": "0.9 s"}]}, **keys)
    figures = result.sections["serving"]["offload"]
    assert (figures["peak_bytes"], figures["lost_bytes"]) == (4 * 1024 * TOKEN_BYTES, 2 * 1024 * TOKEN_BYTES)


def test_each_context_of_a_chain_is_read_from_its_own_port(serve):
    """1,024 tokens go to gpu7 while gpu6 is away, and 32 more to gpu6. Another prompt then pushes all off the GPU."""

    def strategy(task, context, tokens):
        context = yield from waits_between_two_calls(task, context, tokens)
        yield task.wait(1)
        yield task.generate(type(context)(1120), tokens)
        return (yield task.generate(context.extend(16), tokens))

    keys = {"strategy": strategy, "requests": {"count": 1, "prompt_tokens": 1008, "output_tokens": 16}}
    faults = {"faults": [{"node": "gpu6", "duration": "0.5 s"}]}
    result = agents(serve, set=faults, offload={"to": "store", "ports": 2}, **keys)
    sent_bytes = result.table("links").groupby("from").wire_bytes.sum()
    assert sent_bytes["gpu6"] / sent_bytes["gpu7"] == pytest.approx(32 / 1024, rel=0.05)


@pytest.mark.parametrize(("fidelity", "at"), [("packet", "0.1 s"), (None, "1.1 s")])
def test_a_copy_that_loses_data_on_its_way_is_prefilled_again(serve, fidelity, at):
    """A link flaps under the first write, or the first read, which take 0.17 s. The port is never cut off."""
    flap = {"node": "gpu7", "plane": 0, "at": at, "duration": "2 ms", "detection": "1 ms"}
    changes = {"fabric.layout.planes": 2, "fabric.link.rate": "25 MB/s", "faults": [flap]}
    result = agents(serve, set=changes, offload="store", fidelity=fidelity)
    assert result.sections["serving"]["completed"] == 4 and not result.sections["outages"]
    assert result.table("requests").prefill_tokens.tolist() == [1008 + 1024 + 16, 1024, 1024, 1024]


def test_a_workload_that_never_waits_is_told_so(serve):
    assert any("`offload` wrote nothing" in warning for warning in serve(offload="host").warnings)
