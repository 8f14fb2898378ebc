"""Past each limit of docs/limits.md there is a message, before the time or the memory is spent."""

import gzip
import json
import shutil
import tracemalloc

import pytest
from readers import READERS, STORED

import fabricsim as fs
from fabricsim.files.writing import write_atomically

LAUGHS = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
EVENTS = b'{"traceEvents": ['


@pytest.mark.parametrize(
    ("command", "name", "content", "message"),
    [
        ("show", "a.yaml", "extends: sue-256\ngpus: 8193", "8192"),
        ("show", "a.yaml", "extends: a.yaml", "cycle"),
        ("show", "a.yaml", LAUGHS, "aliases"),
        ("show", "a.yaml", "a: &a [*a]", "limit"),
        ("show", "a.yaml", "a: " + "[" * 40 + "]" * 40, "levels"),
        ("show", "a.yaml", "extends: sue-256\nfabric: {link: {rate: " + "9" * 10**5 + " 1}}", "not a quantity"),
        ("show", "a.yaml", "#" * 2**21, "limit"),
        ("show", "a.yaml", "gpus: !!python/name:os.getpid ''", "not allowed"),
        ("import", "a.json", EVENTS + b"[" * 10**6, "levels"),
        ("import", "a.json", EVENTS + b'{"ts": ' + b"9" * 5000 + b"}]}", "digits"),
        ("import", "a.json", EVENTS + b'"' + b"x" * 9 * 2**20, "a value past the limit"),
        (
            "import",
            "a.json",
            b'{"distributedInfo": {"world_size": 9999},' + EVENTS[1:] + b'{"ph":"X","cat":"kernel","ts":1}]}',
            "8192",
        ),
        ("import", "a.json.gz", gzip.compress(EVENTS) + gzip.compress(b" " * 2**22) * 250, "limit"),
        ("export", "a.json.gz", gzip.compress(b" " * 2**22) * 250, "expands past the limit"),
        ("export", "a.json", "[" * 10**5, "levels"),
        ("export", "a.json", '{"format": 1, "ranks": 1, "ranks": 2}', "'ranks' is given twice"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_refusals(command, name, content, message, cli, write, tmp_path):
    status, _, err = cli(command, write(name, content), *([] if command == "show" else ["-o", tmp_path / "out"]))
    assert status == 2
    assert message in err and name in err
    assert not (tmp_path / "out").exists()


def test_a_long_chain_of_extends(cli, write):
    files = [write(f"{number}.yaml", {"extends": f"{number + 1}.yaml"}) for number in range(40)]
    assert "limit of 32 files" in cli("show", files[0])[2]


@pytest.mark.parametrize("name", READERS)
def test_a_huge_file_is_refused_unread(name, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**37)
    tracemalloc.start()
    try:
        with pytest.raises(fs.InputError, match="limit"):
            READERS[name][0](tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_table_of_too_many_cells(monkeypatch):
    monkeypatch.setattr("fabricsim.api.loading.MAX_TABLE_CELLS", 10)
    with pytest.raises(fs.InputError, match=r"parquet: passes the limit of 10 cells"):
        fs.load(STORED / "result")


@pytest.mark.parametrize(
    ("setting", "bound"),
    [("size=5TiB", "4 TiB"), ("fabric.link.latency=1min", "10 s"), ("fabric.link.rate=1Pb/s", "800 Tb/s")],
)
def test_a_limit_is_given_in_the_key_s_own_units(setting, bound, cli):
    assert f"must be less than or equal to {bound}, not" in cli("run", "sue-72", "pair", "--set", setting)[2]


def test_a_small_trace_that_repeats_past_all_limits(cli, write, tmp_path, monkeypatch):
    monkeypatch.setattr("fabricsim.runtime.simulate.Hardware", lambda _: pytest.fail("the system was wired first"))
    block = {"repeat": 10**6, "ops": [{"kind": "collective", "op": "barrier"}]}
    path = write("a.trace.json", {"format": 1, "ranks": 256, "programs": [{"ranks": "0-255", "blocks": [block]}]})
    for arguments in (("run", "sue-256", path), ("export", path, "-o", tmp_path)):
        status, _, err = cli(*arguments)
        assert (status, "limit" in err) == (2, True)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("topology.yaml", lambda path: fs.run(path, "pair")),
        ("traffic.yaml", lambda path: fs.run("sue-256", path)),
        ("run.trace.json", lambda path: fs.run("sue-256", path)),
        ("library.yaml", lambda path: fs.collective("sue-256", library=path)),
        ("calibration.json", lambda path: fs.run("sue-256", "llama-70b-chat", set={"calibration": path})),
        ("result/result.json", fs.load),
        ("sweep/result.json", fs.load),
    ],
)
def test_a_newer_format_is_refused_by_name(name, read, tmp_path):
    path = shutil.copytree(STORED, tmp_path / "stored") / name
    path.write_text(path.read_text().replace("format: 1", "format: 77").replace('"format": 1', '"format": 77'))
    with pytest.raises(fs.InputError, match=r"format.*77.*upgrade"):
        read(str(path))


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def interrupted():
        yield b"half"
        raise KeyboardInterrupt

    path = tmp_path / "result.json"
    path.write_text("[1]")
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, interrupted())
    assert (json.loads(path.read_text()), list(tmp_path.iterdir())) == ([1], [path])
