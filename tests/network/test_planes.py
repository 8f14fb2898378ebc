"""Planes that run apart, against the same flows in one core."""

import numpy as np
import pytest

import fabricsim as fs
from fabricsim.network import planes
from fabricsim.runtime.traffic import simulation

CLEAN = {"gpus": 12, "fabric.layout.planes": 5, "fabric.link.ber": 0}
CLASSES = {"fabric.classes": {"default": 1, "bulk": 3}}


@pytest.fixture
def run(monkeypatch):
    """Returns the result, and whether its planes ran apart."""

    def run_flows(topology, workload, changes, least_packets=1, jobs=1):
        outcomes = []

        def follow(*arguments):
            outcomes.append(planes.follow_apart(*arguments))
            return outcomes[-1]

        monkeypatch.setattr(planes, "LEAST_PLANE_PACKETS", least_packets)
        monkeypatch.setattr(simulation, "follow_apart", follow)
        return fs.run(topology, {"kind": "traffic", **workload}, set=changes, jobs=jobs), outcomes[0] is not None

    return run_flows


def assert_same(one, other):
    assert one.to_dict() == other.to_dict()
    for name, table in one.tables.items():
        for title, column in table.items():
            assert np.array_equal(column, other.tables[name][title]), (name, title)


@pytest.mark.parametrize("preset", ["sue-256", "roce-256", "nvlink-256", "ualink-256"])
@pytest.mark.parametrize("size_bytes", [1, 9_001, 70_000])
@pytest.mark.parametrize("direction", ["push", "pull"])
def test_apart_they_give_the_same_times_and_counts(run, preset, size_bytes, direction):
    workload = {"pattern": "all-to-all", "size": f"{size_bytes} B", "direction": direction}
    (apart, were_apart), (together, _) = (run(preset, workload, CLEAN, least) for least in (1, 2**60))
    assert were_apart
    assert_same(apart, together)


def test_classes_and_late_gpus_are_dealt_as_in_one_core(run, write):
    rows = [
        f"{src},{(src + step) % 12},{3000 * step + src} B,{src % 3} us,{'bulk' if step % 2 else 'default'}"
        for src in range(12)
        for step in range(1, 6)
    ]
    workload = {"file": write("flows.csv", "\n".join(["src,dst,size,start,class", *rows]))}
    (apart, were_apart), (together, _) = (run("nvlink-256", workload, CLEAN | CLASSES, least) for least in (1, 2**60))
    assert were_apart
    assert_same(apart, together)


def test_flows_that_may_find_their_gpu_busy_run_together(run):
    assert not run("roce-256", {"pattern": "permutation", "size": "20 kB", "load": 0.8, "duration": "10 us"}, CLEAN)[1]


def test_chance_gives_the_same_bytes_on_any_number_of_threads(run):
    layout = {"kind": "leaf-spine", "planes": 5, "gpus_per_leaf": 4}
    changes = {"gpus": 12, "fabric.layout": layout, "fabric.link.ber": 0, "fabric.link.frame_loss": 1e-3}
    found = [run("sue-256", {"pattern": "all-to-all", "size": "100 kB"}, changes, jobs=jobs) for jobs in (1, 2, 7)]
    assert all(were_apart and result.network.link_retries for result, were_apart in found)
    for result, _ in found[1:]:
        assert_same(result, found[0][0])


@pytest.mark.parametrize(
    "changes",
    [
        # The incast's queue holds more than a plane's share of this.
        {"fabric.endpoint.outstanding": "600 kB"},
        {"fabric.endpoint.drain_rate": "20 GB/s"},
        {"faults": [{"plane": 1, "at": "5 us"}]},
        # A few links reach their retry limit, and their data moves to other planes.
        {"fabric.link.frame_loss": 0.005, "fabric.link_retry.max_replays": 1},
    ],
)
def test_planes_that_feel_each_other_run_together(run, changes):
    workload = {"pattern": "incast", "size": "1 MB"}
    roomy = CLEAN | {"fabric.endpoint.outstanding": "9 MB", "fabric.transport": "go-back-n"}
    assert run("ualink-256", workload, roomy)[1]
    assert not run("ualink-256", workload, roomy | changes, jobs=2)[1]
