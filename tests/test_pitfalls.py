"""Faults that users of other simulators report, where no one area's tests cover the whole kind."""

import os
import re
import signal
import subprocess
import sys

import pytest
from fabrics import topology, traffic

import fabricsim as fs

CHAT = {
    "kind": "serving",
    "model": "mixtral-8x7b",
    "precision": "fp8",
    "parallel": {"ep": 2},
    "skew": 0.2,
    "requests": {"count": 4, "rate": "50/s", "prompt_tokens": {"mean": 32, "cv": 0.5}, "output_tokens": 4},
}
ENDLESS = ["run", "sue-72", "all-to-all", "--set", "size=64GiB"]
COMMANDS = [
    "run sue-72 pair",
    "compare pair sue-72 hgx-h100",
    "collective sue-72 --op all_reduce --ranks 2 --sizes 1KiB",
    "sweep sue-72 pair --vary size=1KiB,2KiB --jobs 1",
    "explain pair roce-256 sue-256",
    "break-even pair sue-72 --against hgx-h100 --vary fabric.switch.latency --within 5%",
]


@pytest.mark.parametrize("loss", [0.3, 0.7, 0.999])
@pytest.mark.parametrize("link_retry", [False, True])
@pytest.mark.parametrize("transport", ["none", "go-back-n", "selective"])
def test_any_loss_delivers_each_byte_once_or_names_the_link(loss, link_retry, transport):
    system = topology(link={"frame_loss": loss}, link_retry=link_retry, flow_control="credit", transport=transport)
    try:
        network = traffic(system, "pair", 2**16).network
    except fs.SimulationError as error:
        assert re.search(r"gpu\d -> switch0|switch0 -> gpu\d", str(error))
        assert loss > 0.3 or (transport, link_retry) == ("none", False)
    else:
        assert network.delivered_bytes == network.payload_bytes == 2**16
        assert network.link_retries + network.retransmits > 0


@pytest.mark.parametrize(
    "key",
    [
        "size",
        "accelerator.memory",
        "accelerator.memory_bandwidth",
        "accelerator.bf16",
        "fabric.link.rate",
        "fabric.link.latency",
        "fabric.switch.latency",
        "fabric.switch.buffer",
        "fabric.endpoint.latency",
        "fabric.framing.max_payload",
        "fabric.link_retry.timer",
        "fabric.flow_control.credits",
        "fabric.transport.timeout",
    ],
)
def test_a_bare_number_is_refused_with_an_example_that_is_accepted(cli, key):
    status, _, errors = cli("run", "sue-72", "pair", "--set", f"{key}=8")
    assert status == 2
    example = re.search(rf"{key}: 8 has no unit; write it as in '(.+)'", errors)[1]
    assert "unit" not in cli("run", "sue-72", "pair", "--set", f"{key}={example}")[2]


@pytest.mark.parametrize("workload", ["incast", "llama-70b-decode", CHAT], ids=["traffic", "replay", "serving"])
def test_every_column_of_a_quantity_names_its_unit(tmp_path, workload):
    fs.run("hgx-h100", workload).save(tmp_path)
    columns = {name for table in tmp_path.glob("*.csv") for name in table.read_text().splitlines()[0].split(",")}
    words = "time|start|end|finish|arrival|latency|ttft|tpot|queue|pause|stall|size|rate|wire|payload|host"
    quantities = [name for name in columns if re.search(rf"(^|_)({words})(_|$)", name)]
    assert quantities
    assert [name for name in quantities if not name.endswith(("_s", "bytes", "_Bps", "_share"))] == []


@pytest.mark.parametrize(("workload", "idle"), [("llama-70b-decode", 64), (CHAT, 70)], ids=["replay", "serving"])
def test_idle_gpus_are_reported(workload, idle):
    assert f"{idle} of the 72 GPUs are idle" in fs.run("sue-72", workload).warnings


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_a_folder_that_cannot_be_written_fails_before_the_run(cli, write, monkeypatch, command):
    monkeypatch.setattr("fabricsim.packet.engine.Engine.__init__", lambda *_: pytest.fail("the run started"))
    status, output, errors = cli(*command.split(), "--out", write("a-file", "") + "/out")
    assert (status, output) == (2, "")
    assert "a-file" in errors


def test_an_unreachable_gpu_is_one_message_with_file_line_and_key(cli, write):
    write("links.csv", "gpu0,left\ngpu1,left\ngpu2,right\ngpu3,right\n")
    lines = ["extends: sue-72", "gpus: 4", "fabric:", "  layout: {kind: graph, file: links.csv}"]
    status, _, errors = cli("run", write("split.yaml", "\n".join(lines)), "pair")
    assert (status, errors.count("\n")) == (2, 1)
    assert re.search(r"split\.yaml:4: fabric\.layout.*gpu ?[23]", errors, re.IGNORECASE)


def test_serving_prints_the_same_bytes_in_a_bare_process_with_a_cold_cache(cli, write, tmp_path):
    """The other process has its own hash seed, no compiler on its path, and no GPU or protobuf library."""
    arguments = ["run", "sue-72", write("chat.yaml", CHAT), "--json", "--seed", "5"]
    arguments += ["--set", "fabric.link.frame_loss=1e-4"]
    first, again = cli(*arguments)[1], cli(*arguments)[1]
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'triton', 'google.protobuf']));"
        "from fabricsim.cli import main; main()"
    )
    settings = {"PATH": "", "PYTHONHASHSEED": "11", "FABRICSIM_FAST_CACHE": str(tmp_path / "cold")}
    command = [sys.executable, "-c", program, *arguments]
    other = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True, timeout=300)
    assert first == again == other.stdout
    assert first != cli(*arguments, "--seed", "6")[1].replace('"seed": 6', '"seed": 5')


def test_a_long_run_shows_progress_and_ctrl_c_ends_it_without_a_traceback():
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from fabricsim.packet import engine; engine.PROGRESS_PERIOD_S = 0.1;"
        "from fabricsim.cli import main; main()"
    )
    with subprocess.Popen([sys.executable, "-c", program, *ENDLESS], stderr=subprocess.PIPE, text=True) as running:
        try:
            assert any("delivered of" in line for line in running.stderr)
            running.send_signal(signal.SIGINT)
            _, errors = running.communicate(timeout=60)
        finally:
            running.kill()
    assert running.returncode == 130
    assert "Traceback" not in errors


def test_a_long_replay_shows_progress(cli, monkeypatch):
    monkeypatch.setattr("fabricsim.program.execute.PROGRESS_PERIOD_S", -1)
    assert re.search(
        r"replayed (\d+) of \1 collectives", cli("run", "hgx-h100", "llama-70b-decode", "--fidelity", "packet")[2]
    )


def test_output_does_not_grow_with_the_packets(cli, tmp_path):
    def written_bytes(size):
        status, output, errors = cli("run", "hgx-h100", "incast", "--set", f"size={size}", "--out", tmp_path / size)
        assert status == 0
        return len(output + errors) + sum(table.stat().st_size for table in (tmp_path / size).glob("*.csv"))

    assert written_bytes("64MiB") < 2 * written_bytes("64KiB")
