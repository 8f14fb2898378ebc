"""Reading logs and tables, scoring against them, and calibrating on them."""

import json
import os
from pathlib import Path

import pytest
from nccl_logs import TIMES_US, log, read

from fabricsim.api.collectives import collective
from fabricsim.api.serving_score import ServingScore
from fabricsim.api.validation import Validation, calibrate_collectives, validate
from fabricsim.files.columns import Account
from fabricsim.spec.errors import InputError
from fabricsim.study.measured.logs import read_log
from fabricsim.study.measured.series import Hints


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "".join(f" 0: {line}" for line in text.splitlines(keepends=True)),
        lambda text: "".join(f"[1,0]<stdout>:{line}" for line in text.splitlines(keepends=True)),
        lambda text: text.replace("\n", "\nhost0:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 16\n"),
        lambda text: text.replace(" -1 ", " ").replace(" 0 1.0", " 2e-07 1.0"),
        lambda text: text.replace(" -1 ", " ").replace("120.00", "120").replace("4000.00", "4.0e+03"),
        lambda text: text + "2147483648 536870912 float sum -1 80",
    ],
    ids=["plain", "srun", "mpirun", "debug lines", "old columns", "short times", "cut in a row"],
)
def test_a_log_reads_however_it_was_captured(change):
    (series,) = read_log("run.log", change(log(16)), Hints(), Account())
    assert (series.system, series.op, series.ranks, series.nodes) == ("hgx-h100", "all_reduce", 16, 2)
    assert [point.size_bytes for point in series.points] == list(TIMES_US)
    assert series.times_s == pytest.approx([30e-6, 120e-6, 4e-3])


def test_the_table_tells_what_the_header_does_not():
    assert read(log(32, listed=False), has_topology=True)[0] == [("all_reduce", 32, None)]
    assert read(log(shards=8, factor=7 / 8))[0] == [("reduce_scatter", 8, 1)]
    assert read(log(columns="none 0", factor=1))[0] == [("broadcast", 8, 1)]
    assert read(log(factor=1))[0] == [("send_recv", 8, 1)]
    found, warnings = read(log(32, listed=False), has_topology=True, ranks=64)
    assert found == [("all_reduce", 32, None)]
    assert "though --ranks gives 64" in warnings[0]


def test_several_tests_in_one_log_and_one_cut_short():
    gather = log(name="all_gather", shards=8, columns="none -1", factor=7 / 8)
    found, warnings = read(log(name="all_reduce") + gather + log(name="hypercube") + log(name="alltoall", times_us={}))
    assert found == [("all_reduce", 8, 1), ("all_gather", 8, 1)]
    assert ["hypercube_perf is not simulated" in warnings[0], "ends before" in warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("text", "hints", "message"),
    [
        (log(shards=8, columns="none -1", factor=7 / 8), {}, r"all_gather or all_to_all \(give --op\)"),
        (log(listed=False, columns="none 0", factor=1), {}, "give --ranks.*give --topology"),
        (log(), {"op": "all_gather"}, "not those of all_gather"),
        (log(times_us={}), {}, "no results"),
    ],
)
def test_a_log_says_what_it_lacks(text, hints, message):
    with pytest.raises(InputError, match=message):
        read(text, **hints)


# With no library, a transfer on NVLink takes 410 ns and its bytes at 360 GB/s.
WIRE_US = 0.41 + 3_600_000 / 360e3
TABLE = "system,ranks,library,op,bytes,time_us,note\n" + "".join(
    f"{system},{ranks},ideal,send_recv,3600000,{WIRE_US * factor:.4f},{note}\n"
    for system, ranks, factor, note in [
        ("hgx-h100", 2, 1, ""),
        ("hgx-h100", 4, 2, ""),
        ("hgx-h100", 8, 9, "NOISY: outlier"),
        ("abacus", 2, 1, ""),
    ]
)


def test_validate_scores_held_out_rank_counts_apart(cli, write, tmp_path):
    status, output, _ = cli("validate", write("t.csv", TABLE), "--held-out", 4, "--json", "--out", tmp_path / "out")
    found = json.loads(output)
    assert status == 0
    scores = found["scores"]["inside one domain"]
    assert scores["others"]["median"] < 0.002
    assert scores["held out"]["bias"] == pytest.approx(-0.5, abs=0.002)
    assert list(found["left_out"].values()) == [1, 1]
    assert Validation.from_dict(found).to_dict() == found
    assert "Simulated against measured" in (tmp_path / "out" / "report.html").read_text()


def test_a_table_as_a_spreadsheet_saves_it(write):
    text = "Results\r\n\r\nSize (B);Time (ms)\r\n3.600.000;0,01041\r\n"
    path = write("t.csv", text.encode("utf-16"))
    (row,) = validate(path, topology="hgx-h100", library="ideal", op="sendrecv", ranks=2).predictions
    assert abs(row.error) < 0.002


def test_series_are_flagged_in_a_file_beside_the_table(write):
    write("t_series.csv", "system,ranks,library,op,flags\nhgx-h100,4,ideal,send_recv,noisy\n")
    path = write("t.csv", TABLE)
    assert [row.ranks for row in validate(path).predictions] == [2]
    assert [row.ranks for row in validate(path, flagged=True).predictions] == [2, 4, 8]


def test_a_table_of_expert_exchanges(write):
    header = "system,ranks,library,mode,phase,tokens_per_rank,hidden,topk,experts,dtype,time_us\n"
    path = write(
        "moe.csv", header + f"hgx-h100,2,ideal,one_sided,combine,512,7168,8,256,bf16,{0.41 + 512 * 14336 / 360e3}\n"
    )
    assert abs(validate(path).predictions[0].error) < 0.002


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "t.csv: no measurements"),
        ("ranks,op,bytes,time_us\n", "no rows"),
        ("ranks,op,bytes,time_us\n2,all_reduce,8,0\n", "t.csv:2: time_us: is zero"),
        ("ranks,op,bytes,time_us\n0,all_reduce,8,1\n", "t.csv:2: ranks: 0 is out of range"),
        ("op,bytes,time_us\nall_reduce,8,1\n", "--ranks"),
        ("ranks,bytes,time_us\n2,8,1\n", "--op"),
        ("ranks,op,bytes,time_us\n2,all_reduce,8,1\n", "--topology"),
        ("ranks,op,bytes,time_us\n2,dispatch,8,1\n", "tokens_per_rank"),
        ("system,ranks,op,bytes,time_us\nabacus,2,all_reduce,8,1\n", "no preset describes 'abacus'"),
        ("system,nodes,ranks,op,bytes,time_us\nhgx-h100,1,16,all_reduce,8,1\n", "t.csv:2: 16 ranks do not make 1"),
    ],
)
def test_a_bad_table_names_the_fix(cli, write, text, message):
    status, _, error = cli("validate", write("t.csv", text))
    assert status == 2
    assert message in error


def test_calibration_finds_a_known_library_and_a_topology_uses_it(write, tmp_path):
    truth = {"library.protocols.ll.setup": "9 us", "library.protocols.ll.sync": "1 us"}
    options = {"op": "all_gather", "sizes": "1KiB..64KiB"}
    paths = []
    for ranks in (2, 8):
        times_us = {
            row.bytes: row.time_s * 1e6 for row in collective("hgx-h100", ranks=ranks, set=truth, **options).rows
        }
        text = log(ranks, "all_gather", shards=ranks, columns="none -1", factor=1 - 1 / ranks, times_us=times_us)
        paths.append(write(f"{ranks}.log", text))
    result = calibrate_collectives(paths, tmp_path / "mine.yaml")
    assert result.fitted["median_error_before"] > 0.2
    assert result.scores["inside one domain"]["all"].p90 < 0.03

    topology = write("cluster.yaml", {"extends": "hgx-h100", "libraries": {"nccl": "mine.yaml"}})
    unseen, true = (
        collective(*what, ranks=4, set=changes, **options) for *what, changes in [(topology, {}), ("hgx-h100", truth)]
    )
    assert [row.time_s for row in unseen.rows] == pytest.approx([row.time_s for row in true.rows], rel=0.03)
    with pytest.raises(InputError, match="one of the measurements"):
        calibrate_collectives(paths, paths[0])


@pytest.mark.skipif("FABRICSIM_DATA" not in os.environ, reason="needs the public logs in FABRICSIM_DATA")
def test_every_public_log_reads_or_names_the_option_that_it_needs():
    for path in sorted(Path(os.environ["FABRICSIM_DATA"], "nccl-logs").iterdir()):
        op = {"a100_efa": "scatter", "h200_roc": "all_gather"}.get(path.name[:8])
        if op:
            with pytest.raises(InputError, match="--op"):
                read(path.read_text())
        found, _ = read(path.read_text(), op=op, has_topology=True)
        assert f"_{found[0][1]}ranks" in path.name or (found[0][1], "old_columns" in path.name) == (32, True)


def test_python_scores_a_serving_table_as_the_command_does(write, monkeypatch):
    monkeypatch.setattr("fabricsim.api.serving_score.score_serving", lambda path, **_: ServingScore(path, [], []))
    table = write("serving.csv", "system,model,ttft_ms,tpot_ms\n")
    assert str(validate(table).file) == str(table)
    with pytest.raises(InputError, match="scored alone"):
        validate(table, ranks=8)
