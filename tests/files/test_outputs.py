"""Nothing of the user's is replaced, and a folder holds one run, whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from readers import STORED

import fabricsim as fs
from fabricsim.api import runs
from fabricsim.cli import saving
from fabricsim.compute.calibration import load_calibration, save_calibration
from fabricsim.files.writing import check_output
from fabricsim.spec.errors import InputError

TOPOLOGY = {"gpus": 2, "fabric": {"link": {"rate": "400 Gb/s"}}}
PAIR = {"extends": "pair"}
CHAT = {"kind": "serving", "model": "llama-3.1-8b", "requests": {"count": 2, "prompt_tokens": 8, "output_tokens": 4}}
TRACE = STORED / "run.trace.json"
MINE = "prompt_tokens,output_tokens\n8,4\n"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def pair():
    return fs.run(TOPOLOGY, "pair")


@pytest.fixture(scope="module")
def chat():
    return fs.run(TOPOLOGY, CHAT)


@pytest.mark.parametrize(
    "name", ["links.csv", "messages.parquet", "result.json", "report.html", "tables.json", "timeline.json"]
)
def test_a_users_file_is_refused_before_the_run_and_by_save(cli, write, tmp_path, monkeypatch, pair, name):
    write(f"out/{name}", '{"format": 1, "mine": true}')
    before = contents(tmp_path / "out")
    monkeypatch.setattr(runs, "simulate", None)
    status, out, err = cli("run", "sue-72", "pair", "--out", tmp_path / "out")
    assert (status, out) == (2, "") and f"{name}: exists" in err
    with pytest.raises(InputError, match="is not replaced"):
        pair.save(tmp_path / "out")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("compare pair sue-72 hgx-h100", "run-2/links.csv"),
        ("sweep sue-72 pair --vary size=1KiB,2KiB", "summary.csv"),
        ("collective hgx-h100", "collective.csv"),
        ("frontier llama-70b-chat hgx-h100", "designs.csv"),
        ("availability hgx-h100 llama-70b-chat", "outages.csv"),
        ("explain pair sue-72 hgx-h100", "report.html"),
    ],
)
def test_every_command_looks_before_it_works(cli, write, tmp_path, command, name):
    write(f"out/{name}", MINE)
    status, out, err = cli(*command.split(), "--out", tmp_path / "out")
    assert (status, out) == (2, "") and f"{Path(name)}: exists" in err
    assert contents(tmp_path / "out") == {name: MINE.encode()}


@pytest.mark.parametrize(
    ("changes", "workload"),
    [
        ({"faults": "[{plane: 0, at: 1 s}]"}, PAIR),
        ({"timeline_ranks": "0"}, CHAT),
        ({}, {"kind": "replay", "trace": str(TRACE)}),
        (
            {},
            {"kind": "mix", "jobs": [{"name": "a", "workload": CHAT}, {"name": "b", "workload": PAIR | {"ranks": 2}}]},
        ),
    ],
)
def test_the_files_foreseen_are_those_written(write, changes, workload):
    given = "hgx-h100", write("w.yaml", workload)
    assert set(saving.run_files(*given, changes)) == {
        "timeline.json",
        *saving.table_files(*fs.run(*given, set=changes).tables),
    }


@pytest.mark.parametrize("is_earlier_table", [False, True])
def test_an_input_is_never_replaced(cli, write, tmp_path, chat, is_earlier_table):
    out = tmp_path / "out"
    chat.save(out) if is_earlier_table else write("out/requests.csv", MINE)
    before, given = contents(out), f"requests.file={out}/../out/requests.csv"
    status, _, err = cli("run", "hgx-h100", write("w.yaml", CHAT), "--set", given, "--out", out)
    assert status == 2 and ("is an input" if is_earlier_table else "is not replaced") in err
    assert contents(out) == before


@pytest.mark.parametrize("is_first_release", [False, True])
def test_a_second_result_takes_the_place_of_the_first_and_of_nothing_else(
    write, tmp_path, pair, chat, is_first_release
):
    out = fs.compare("pair", [TOPOLOGY]).save(tmp_path / "out").parent
    if is_first_release:
        # It left an earlier result's tables behind, and recorded no digests.
        for name, content in contents(pair.save(tmp_path / "earlier").parent).items():
            write(f"out/{name}", content)
        write("out/tables.json", {"format": 1, "tables": ["links"]})
    mine = {"notes.txt": b"mine", "summary.csv": b"a\n1\n", "kept.parquet": (out / "run-1/links.parquet").read_bytes()}
    for name, content in mine.items():
        write(f"out/{name}", content)
    chat.save(out)
    assert contents(out) == contents(chat.save(tmp_path / "fresh").parent) | mine
    assert not (out / "run-1").exists()


@pytest.mark.parametrize("is_first_release", [False, True])
def test_a_table_that_was_edited_is_the_users(write, tmp_path, pair, is_first_release):
    out = pair.save(tmp_path / "out").parent
    if is_first_release:
        write("out/tables.json", {"format": 1, "tables": list(pair.tables)})
    write("out/links.csv", (out / "links.csv").read_text().replace("gpu0", "mine"))
    with pytest.raises(InputError, match=r"links\.csv: exists"):
        pair.save(out)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("moves", [1, 12])
def test_a_save_that_fails_midway_leaves_the_earlier_result_whole(tmp_path, monkeypatch, pair, chat, failure, moves):
    before, replace, count = contents(pair.save(tmp_path).parent), Path.replace, iter(range(1000))

    def failing(source, target):
        if next(count) == moves:
            raise failure
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises((InputError, KeyboardInterrupt)):
        chat.save(tmp_path)
    assert contents(tmp_path) == before


def test_measurements_in_the_folder_are_safe_from_their_score(cli, write, tmp_path):
    table = write(
        "serving.csv", "system,model,framework,tp,isl,osl,concurrency,tpot_ms\nhgx-h100,llama-3.1-8b,vllm,1,8,4,1,7\n"
    )
    status, out, err = cli("validate", table, "--out", tmp_path)
    assert (status, out) == (2, "") and "serving.csv: exists" in err
    assert cli("validate", table, "--out", tmp_path / "score")[0] == 0


def test_an_index_cannot_claim_files_outside_its_folder(write, tmp_path, pair):
    outside = pair.save(tmp_path / "other")
    index = json.loads((outside.parent / "tables.json").read_text())
    write("out/tables.json", index | {"files": {"../other/report.html": index["files"]["report.html"]}})
    pair.save(tmp_path / "out")
    assert outside.exists()


@pytest.mark.parametrize("command", ["schema -o", "show hgx-h100 --draw", "import EXPORT -o"])
@pytest.mark.parametrize("name", ["file", "file.json.gz"])
def test_a_single_output_replaces_only_its_own_kind(cli, write, tmp_path, command, name):
    fs.export_trace(TRACE, tmp_path / "export")
    words = command.replace("EXPORT", str(tmp_path / "export")).split()
    path = write(name, "")
    assert cli(*words, path)[0] == cli(*words, path)[0] == 0
    for mine in ('{"traceEvents": []}', TRACE.read_text(), "<!doctype html>\n<title>mine</title>"):
        status, _, err = cli(*words, write(name, mine))
        assert status == 2 and "is not replaced" in err and Path(path).read_text() == mine


def test_a_calibration_is_replaced_only_by_a_calibration(cli, write, tmp_path):
    save_calibration(load_calibration(STORED / "calibration.json"), path := tmp_path / "c.json")
    assert check_output(path, "calibration") == path
    with pytest.raises(InputError, match="is not a trace"):
        check_output(path, "trace")
    for option in ("--collectives", "--operators"):
        status, _, err = cli("calibrate", option, write("m.csv", MINE), "-o", write("mine.yaml", "launch: 2 us\n"))
        assert status == 2 and "is not replaced" in err


@pytest.mark.parametrize("encoding", ["et", "json"])
def test_an_export_replaces_an_earlier_one_whole_and_nothing_else(write, tmp_path, encoding):
    out, kernel = tmp_path / "out", {"kind": "kernel", "name": "k", "time_ns": 1000}
    fs.export_trace(TRACE, out, encoding=encoding)
    smaller = {"format": 1, "ranks": 2, "programs": [{"ranks": "0-1", "blocks": [{"ops": [kernel]}]}]}
    fs.export_trace(write("run.trace.json", smaller), out, encoding=encoding)
    assert set(contents(out)) == {f"run.0.{encoding}", f"run.1.{encoding}"}
    for name in (f"run.3.{encoding}", "comm_groups.json"):
        mine = Path(write(f"out/{name}", '{"1": [0,1]}'))
        before = contents(out)
        with pytest.raises(InputError, match=f"{name}: exists"):
            fs.export_trace(TRACE, out, encoding=encoding)
        assert contents(out) == before
        mine.unlink()


def test_a_full_disk_under_standard_output_is_one_message():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "fabricsim", "run", "sue-72", "pair", "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("error: standard output: cannot be written")


def test_saving_from_python_keeps_a_table_that_the_run_read(tmp_path, chat):
    before = contents(chat.save(tmp_path).parent)
    again = fs.run(TOPOLOGY, CHAT | {"requests": {"file": str(tmp_path / "requests.csv")}})
    with pytest.raises(InputError, match=r"requests\.csv: is an input"):
        again.save(tmp_path)
    assert contents(tmp_path) == before


def test_a_converted_topology_that_was_edited_is_the_users(write, tmp_path):
    peer, path = write("ns3.txt", "3 1 2\n0\n0 1 100Gbps 1us 0\n0 2 100Gbps 1us 0\n"), tmp_path / "t.yaml"
    text = fs.convert(peer, path).text
    write("t.yaml", text.replace("\n", "\r\n"))
    fs.convert(peer, path)
    for edited in (text.replace("100 Gb/s", "200 Gb/s"), text + "name: mine\n", text[: text.rindex("#")]):
        with pytest.raises(InputError, match="is not replaced"):
            fs.convert(peer, write("t.yaml", edited))


def test_a_trace_from_a_users_own_script_is_theirs(write):
    mine = json.dumps({"format": 1, "ranks": 1} | json.loads(TRACE.read_text()), indent=1)
    with pytest.raises(InputError, match="is not replaced"):
        check_output(write("t.json", mine), "trace")
