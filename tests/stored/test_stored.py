"""Files as the first release wrote them. They must load for ever: add files for a new format, and edit none."""

import json

import pytest
from readers import STORED

import fabricsim as fs
from fabricsim.api.loading import VIEWS
from fabricsim.compute.calibration import load_calibration
from fabricsim.compute.model import load_model
from fabricsim.spec.recognise import recognise
from fabricsim.spec.scenario import load_system, load_workload
from fabricsim.traces.files import load_trace, save_trace

TOPOLOGY = STORED / "topology.yaml"
# The studies' files lie beside their tests.
RESULTS = sorted([*STORED.glob("*/result.json"), *STORED.glob("printed/*"), *STORED.parent.glob("whatif/stored/*")])


def test_topology():
    topology = load_system(TOPOLOGY).topology
    assert (topology.gpus, topology.domains, topology.faults[0].at_ps) == (16, 2, 10**12)
    assert (topology.scale_out.link.rate_Bps, topology.scale_out.link.latency_ps) == (50e9, 65_000)
    assert (topology.fabric.link.frame_loss, topology.scale_out.framing.packet_overhead_bytes) == (1e-12, 58)


def test_traffic():
    assert fs.run(TOPOLOGY, STORED / "traffic.yaml").network.delivered_bytes == 3 * 65536


def test_serving():
    workload, _ = load_workload(STORED / "serving.yaml")
    assert (workload.parallel.gpus, workload.requests.rate, workload.strategy.inner.draft_tokens) == (4, 20, 2)


def test_replay_with_its_trace_and_library():
    workload, _ = load_workload(STORED / "replay.yaml")
    assert (workload.library.launch_ps, workload.library.protocols["small"].max_size_bytes) == (2 * 10**6, 2**20)
    # Half the ranks run two kernels of 1500.5 ns.
    assert fs.run(TOPOLOGY, STORED / "replay.yaml").breakdown_s["compute"] == pytest.approx(1500.5e-9)


@pytest.mark.parametrize("name", ["again.json", "again.json.gz"])
def test_a_trace_loses_nothing_when_saved_again(name, tmp_path):
    trace = load_trace(STORED / "run.trace.json")
    save_trace(trace, tmp_path / name)
    assert load_trace(tmp_path / name) == trace
    assert trace.groups == {"tp": ((0, 1), (2, 3))}


def test_calibration():
    calibration = load_calibration(STORED / "calibration.json")
    assert (calibration.gpu, calibration.measurements[0].time_ns) == ("NVIDIA H200", {"torch": 20800.0})


def test_model():
    model = load_model(STORED / "model.yaml")
    assert (model.layers, model.experts.dense_layers, model.latent.kv_rank) == (4, 1, 16)


def holds(new, old):
    """Later releases may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_results_open_whole(path):
    loaded = fs.load(path)
    assert holds(loaded.to_dict(), json.loads(path.read_text()))
    assert recognise(path) == "result"
    assert repr(loaded) and loaded.plot().data


def test_every_kind_of_result_is_stored():
    assert {type(fs.load(path)).__name__ for path in RESULTS} == {home.partition(".")[2] for home in VIEWS.values()}


@pytest.mark.parametrize("folder", ["result", "sweep"])
def test_saved_folders(folder):
    assert "6.378" in repr(fs.load(STORED / folder))


def test_a_result_keeps_its_tables():
    assert list(fs.load(STORED / "result").table("messages")["bytes"]) == [65536] * 3
