import json

import pytest

from fabricsim.api.collectives import Bandwidth, collective


def rows(cli, *arguments):
    status, output, error = cli("collective", *arguments, "--json")
    assert status == 0, error
    assert json.loads(output)["format"] == 1
    return json.loads(output)["rows"]


@pytest.mark.parametrize(
    ("op", "factor"),
    [("all_reduce", 2 * 5 / 6), ("all_gather", 5 / 6), ("alltoall", 5 / 6), ("broadcast", 1), ("sendrecv", 1)],
)
def test_rows_are_nccl_tests(cli, op, factor):
    found = rows(cli, "hgx-h100", "--op", op, "--ranks", 6, "--sizes", "0,4B,1KiB..4KiB")
    assert [row["bytes"] for row in found] == [0, 4, 1024, 2048, 4096]
    for row in found:
        assert row["algbw_Bps"] == pytest.approx(row["bytes"] / row["time_s"])
        assert row["busbw_Bps"] == pytest.approx(row["algbw_Bps"] * factor)


def test_five_gib_reaches_the_links_rate(cli):
    (row,) = rows(cli, "hgx-h100", "--library", "ideal", "--algorithm", "ring", "--sizes", "5GiB")
    # 450 GB/s, of which 128 B in 160 are payload.
    assert row["busbw_Bps"] == pytest.approx(360e9, rel=0.005)


def test_one_rank_costs_only_its_launch(cli):
    (row,) = rows(cli, "hgx-h100", "--ranks", 1, "--sizes", "1GiB", "--library", "ideal", "--set", "library.launch=3us")
    assert row["time_s"] == 3e-6
    assert rows(cli, "hgx-h100", "--ranks", 1, "--sizes", "1GiB", "--library", "ideal")[0]["algbw_Bps"] == 0


def test_nodes_spread_the_ranks_over_the_network(cli):
    options = ("--set", "gpus=16", "--op", "send_recv", "--library", "ideal", "--sizes", "64MiB", "--ranks", 2)
    assert rows(cli, "hgx-h100", *options, "--nodes", 2)[0]["algbw_Bps"] == pytest.approx(50e9, rel=0.015)


def test_experts_take_tokens(cli):
    options = ("--op", "dispatch", "--library", "ideal", "--dtype", "fp4", "--tokens", 1024, "--fidelity", "packet")
    (row,) = rows(cli, "hgx-h100", *options)
    assert row["time_s"] == pytest.approx(1024 * 7 * 4032 / 360e9, rel=0.01)


def test_the_table_the_plot_and_the_saved_result_agree(tmp_path):
    result = collective("sue-72", ranks=8, sizes=[1024, "1 MiB"], audit=True)
    assert f"{result.rows[1].time_s * 1e6:.2f}" in repr(result)
    assert "no public measurement" in repr(result)
    assert list(result.plot().data[0].y) == list(result.to_frame()["busbw_Bps"] / 1e9)
    result.save(tmp_path)
    assert Bandwidth.from_dict(json.loads((tmp_path / "result.json").read_text())).to_dict() == result.to_dict()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--ranks", 9), "gpus: 8 are too few for 9 ranks"),
        (("--ranks", 0), "--ranks: 0 is out of range"),
        (("--ranks", 2, "--nodes", 3), "check --ranks and --nodes"),
        (("--op", "al_reduce"), "did you mean 'all_reduce'"),
        (("--sizes", "1024"), "has no unit"),
        (("--sizes", ","), "--sizes: empty"),
        (("--sizes", "0..1KiB"), "never doubles"),
        (("--sizes", "9TiB"), "out of range"),
        (("--algorithm", "rign"), "did you mean 'ring'"),
        (("--algorithm", "in-switch", "--set", "fabric.switch.reduction=false"), "needs fabric.switch.reduction"),
        (("--library", "ncl"), "did you mean 'nccl'"),
        (("--set", "library.protocols.ll.efficiency=2"), "efficiency"),
        (("--set", "library.protocols.l128.setup=2us"), "l128"),
        (("--op", "dispatch", "--sizes", "1KiB"), "takes --tokens"),
        (("--op", "dispatch", "--top-k", 9, "--experts", 8), "--top-k"),
        (("--op", "dispatch", "--skew", "nan"), "--skew"),
    ],
)
def test_bad_input_names_the_fix(cli, arguments, message):
    status, _, error = cli("collective", "hgx-h100", *arguments)
    assert status == 2
    assert message in error
