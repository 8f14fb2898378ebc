"""Jobs on one fabric, worked by hand."""

import numpy as np
import pytest
from mixes import FABRIC, LEAVES, PLAIN, TINY, chat, job, jobs, mix, run, traffic
from readers import STORED

import fabricsim as fs

METHODS = pytest.mark.parametrize("method", ["packet", "tables"])
MS = 1e-3
PAIR = traffic("pair", "1 MB")


@pytest.mark.parametrize("fidelity", ["packet", "fast"])
@pytest.mark.parametrize("topology", ["roce-256", "uec-256"])
def test_jobs_that_share_no_link_get_exactly_their_times_alone(topology, fidelity, write):
    experts = write("moe.yaml", TINY | {"layers": 2, "experts": {"count": 8, "top_k": 2, "width": 512}})
    requests = {"rate": "2000/s", "output_tokens": {"min": 2, "max": 6}}
    workloads = {
        "chat": chat(experts, parallel={"ep": 4}, requests=requests, stragglers={"jitter": 0.1, "gpus": [1]}, skew=0.5),
        "bulk": traffic("incast", "2 MB", ranks=6),
        "trace": str(STORED / "run.trace.json"),
        "noise": traffic("permutation", "64 KiB", ranks=4, load=0.5, duration="50 us"),
    }
    settings = {"set": {"gpus": 32, "fabric.layout.planes": 2}, "fidelity": fidelity, "seed": 3}
    starts = ["3 ms", "0 s", "1 us", "2 ms"]
    listed = [job(name, workloads[name], start=start) for name, start in zip(workloads, starts, strict=True)]
    together = fs.run(topology, mix(*reversed(listed)), **settings)
    for name, workload in workloads.items():
        alone, own = fs.run(topology, workload, **settings), together.jobs[name]
        assert (own.time_s, own.sections["slowdown"], own.sections["shares_links_with"]) == (alone.time_s, 1, [])
        assert own.network.payload_bytes == alone.network.payload_bytes
        for key in ("tpot_s", "itl_s") if name == "chat" else ():
            assert own.sections["serving"][key] == alone.sections["serving"][key]
    assert together.time_s == pytest.approx(
        max(each.sections["start_s"] + each.time_s for each in together.jobs.values())
    )
    assert sum(together.breakdown_s.values()) == pytest.approx(together.time_s)
    assert together.network.payload_bytes == sum(each.network.payload_bytes for each in together.jobs.values())


@METHODS
@pytest.mark.parametrize(
    ("topology", "first", "second"),
    [(PLAIN, "0,2", "1,2"), (PLAIN, "0,1", "0,2"), (PLAIN, "0,1", "0,1"), (LEAVES, "0,4", "1,8")],
    ids=["one receiver", "one sender", "one pair", "one uplink"],
)
def test_two_equal_flows_on_one_link_each_get_half(topology, first, second, method):
    found = jobs(topology, mix(job("a", PAIR, first), job("b", PAIR, second)), method)
    for each in found.values():
        assert each["time_s"] == pytest.approx(2 * MS, rel=0.01)
        assert each["alone"]["time_s"] == pytest.approx(1 * MS, rel=0.01)
        assert each["slowdown"] == pytest.approx(2, rel=0.01)
        assert each["network"]["payload_bytes"] == each["network"]["delivered_bytes"] == 10**6


@METHODS
def test_a_job_starts_when_it_is_told_to(method):
    """The first has half its bytes left when the second comes, and the second half of its own when the first ends."""
    result = run(PLAIN, mix(job("a", PAIR, "0,1"), job("b", PAIR, "0,2", start="500 us")), method)
    assert [each["time_s"] for each in result.sections["jobs"].values()] == pytest.approx([1.5 * MS] * 2, rel=0.01)
    assert result.time_s == pytest.approx(2 * MS, rel=0.01)
    assert result.tables["job-2/messages"]["start_s"].tolist() == [0.5 * MS]


@METHODS
def test_classes_share_a_link_by_their_weights(method):
    topology = PLAIN | {"fabric": FABRIC | {"classes": {"low": 1, "high": 3}}}
    found = jobs(topology, mix(job("a", PAIR, "0,1", **{"class": "high"}), job("b", PAIR, "0,2")), method)
    assert [each["time_s"] for each in found.values()] == pytest.approx([4 / 3 * MS, 2 * MS], rel=0.01)


@METHODS
def test_a_class_keeps_a_serving_job_out_of_an_incasts_queue(method, model):
    def slowdown(chat_class):
        topology = PLAIN | {"fabric": FABRIC | {"classes": {"bulk": 1, "chat": 99}, "switch": {"buffer": "2 MB"}}}
        own, incast = job("chat", chat(model), "0-1", **{"class": chat_class}), traffic("incast", "20 MB")
        return jobs(topology, mix(own, job("bulk", incast, "0,2-4")), method)["chat"]["slowdown"]

    assert slowdown("chat") < 1.1 and slowdown("bulk") > 3


@METHODS
def test_background_traffic_offers_its_load_until_the_other_jobs_end(method):
    """A flow beside a load of 30% has the other 70%."""
    noise = traffic("pair", "10 kB", load="30%")
    result = run(PLAIN, mix(job("noise", noise, "0,1"), job("flow", traffic("pair", "35 MB"), "0,2")), method)
    found = result.sections["jobs"]
    assert result.time_s == found["flow"]["time_s"] == pytest.approx(50 * MS, rel=0.05)
    assert found["noise"]["messages"]["count"] == pytest.approx(1500, rel=0.1)
    assert found["noise"]["network"]["payload_bytes"] == 10_000 * found["noise"]["messages"]["count"]
    # An M/D/1 queue waits for load / (2 (1 - load)) of a flow's time. Beside the other flow, each of its three
    # trains of packets follows one of 4 us.
    assert found["noise"]["alone"]["completion_mean_s"] == pytest.approx(2e-6 + 10e-6 * (1 + 0.3 / 1.4), rel=0.1)
    assert found["noise"]["messages"]["completion_s"]["mean"] == pytest.approx(
        2e-6 + 22e-6 * (1 + 0.66 / 0.68), rel=0.1
    )


@METHODS
def test_background_traffic_that_meets_nobody_lasts_as_long_as_the_mix(method):
    noise = traffic("incast", "1 kB", load="50%")
    listed = job("noise", noise, "4-6"), job("flow", PAIR, "0,1"), job("late", noise, "8-9", start="1 s")
    result = run(PLAIN, mix(*listed), method)
    counts = [each["messages"]["count"] for each in result.sections["jobs"].values()]
    assert counts == pytest.approx([500, 1, 0], rel=0.1)
    assert "late: it starts after the other jobs have ended, and sends nothing" in result.warnings


def test_an_incast_may_have_several_receivers():
    table = fs.run(PLAIN, traffic("incast", "1 kB", ranks=7, receivers=2)).table("messages")
    assert dict(zip(table.src, table.dst, strict=True)) == {2: 0, 3: 1, 4: 0, 5: 1, 6: 0}


def test_a_load_with_a_duration_runs_outside_a_mix():
    result = fs.run(PLAIN, traffic("all-to-all", "1 kB", ranks=4, load="25%", duration="2 ms"))
    received_bytes = result.table("messages").groupby("dst")["bytes"].sum()
    assert received_bytes.tolist() == pytest.approx([500_000] * 4, rel=0.12)


@pytest.mark.parametrize(
    ("keys", "second", "expected"),
    [
        ({}, {}, ["0,1", "4-6", "2,3"]),
        ({"placement": "spread"}, {}, ["0,8", "1,5,11", "2,9"]),
        ({"placement": "spread"}, {"gpus": "0-2"}, ["3,9", "0-2", "4,10"]),
        ({}, {"placement": "spread"}, ["0,1", "2,6,11", "4,5"]),
    ],
)
def test_placement(keys, second, expected):
    """Leaves have four GPUs, and a packed job spans the fewest that it can."""
    two, three = (traffic("incast", "1 kB", ranks=ranks) for ranks in (2, 3))
    found = jobs(LEAVES, mix(job("a", two), job("b", three) | second, job("c", two), **keys), "packet")
    assert [each["gpus"] for each in found.values()] == expected


def test_traffic_shares_gpus_where_none_are_left(model):
    listed = job("all", traffic("pair", "1 kB"), "0-15"), job("chat", chat(model, requests={"output_tokens": 1}))
    found = jobs(PLAIN, mix(*listed, job("more", traffic("pair", "1 kB", ranks=3))), "packet")
    assert [each["gpus"] for each in found.values()] == ["0-15", "0,1", "0-2"]


def test_tables_warn_of_background_traffic_that_falls_behind():
    listed = job("noise", traffic("pair", "10 kB", load="90%"), "0,1"), job("flow", traffic("pair", "5 MB"), "0,2")
    assert any("10% off" in warning for warning in run(PLAIN, mix(*listed), "tables").warnings)


def test_a_jobs_rank_0_is_its_first_gpu(write, model):
    flows = {"kind": "traffic", "file": write("flows.csv", "src,dst,size,class\n2,0,1 kB,kv\n0,1,2 kB,\n1,2,3 kB,kv\n")}
    own = chat(model, timeline_ranks=1, requests={"output_tokens": 2})
    result = fs.run(PLAIN, mix(job("flows", flows, "9,5,7", **{"class": "bulk"}), job("chat", own, "13,11")))
    rows = result.jobs["flows"].table("messages")[["src", "dst", "class", "bytes"]].to_numpy().tolist()
    assert rows == [[7, 9, "kv", 1000], [9, 5, "bulk", 2000], [5, 7, "kv", 3000]]
    assert set(result.jobs["chat"].table("ops")["rank"]) == {11}
    links = result.table("links")
    assert set(links[links.wire_bytes > 500]["from"]) == {"switch0", "gpu9", "gpu5", "gpu7", "gpu13", "gpu11"}


@METHODS
def test_each_job_keeps_its_own_library(method, model):
    short = {"output_tokens": 3}
    listed = [
        job(name, chat(model, library=name, requests=short), gpus) for name, gpus in (("ideal", "0,4"), ("nccl", "1,5"))
    ]
    found = jobs(LEAVES, mix(*listed), method)
    assert found["ideal"]["shares_links_with"] == ["nccl"]
    assert found["ideal"]["breakdown_s"]["library"] == 0 < found["nccl"]["breakdown_s"]["library"]


def test_the_bystander_of_an_incast_ranks_as_published():
    """As measured for MRC: worst under PFC alone, then DCQCN, and unharmed with spraying and trimming."""

    def share(topology, **settings):
        layout = {"kind": "leaf-spine", "planes": 1, "gpus_per_leaf": 8, "spines": 1, "uplink_rate": "1.6 Tb/s"}
        settings |= {"gpus": 16, "fabric.layout": layout, "fabric.switch.buffer": "20 MB"}
        listed = job("incast", traffic("incast", "30 MB"), "8,0-6"), job("bystander", traffic("pair", "100 MB"), "7,9")
        return 1 / jobs(topology, mix(*listed), "packet", set=settings)["bystander"]["slowdown"]

    pfc, dcqcn = share("roce-256", **{"fabric.transport.congestion_control": "none"}), share("roce-256")
    assert pfc < 0.5 and pfc < dcqcn < share("uec-256") == pytest.approx(1, abs=0.03)


def test_failures_strike_a_mix(model):
    topology = PLAIN | {"failures": [{"of": "link", "mtbf": "20 ms", "duration": "100 us"}]}
    topology["fabric"] = FABRIC | {"transport": {"kind": "go-back-n", "timeout": "200 us"}}
    workload = mix(job("chat", chat(model), "0-1"), job("flow", traffic("pair", "20 MB"), "2,0"))
    result, sound = fs.run(topology, workload), fs.run(topology | {"failures": []}, workload)
    assert result.sections["events"]["link"] > 0 and result.time_s > sound.time_s
    assert np.isfinite([each["slowdown"] for each in result.sections["jobs"].values()]).all()


def test_like_loads_do_not_start_their_flows_together():
    """Flows that all met a twin would take 1.5 times as long or more. At 2% each, few meet."""
    load = traffic("pair", "20 kB", load=0.02, duration="40 ms")
    found = jobs(PLAIN, mix(job("a", load, "1,0"), job("b", load, "2,0")), "packet")
    assert max(each["slowdown"] for each in found.values()) < 1.1


def test_a_brief_incast_beside_steps_keeps_its_rate_cuts():
    serving = chat("llama-3.1-8b", requests={"output_tokens": 4})
    both = mix(job("chat", serving, "0-1"), job("incast", traffic("incast", "16 MB"), "0,2,3", start="4 ms"))
    fast, packet = (jobs("roce-256", both, each, set={"gpus": 4})["incast"] for each in ("tables", "packet"))
    assert fast["time_s"] == pytest.approx(packet["time_s"], rel=0.1)
