"""Rows, kernels and nodes are counted before any is parsed, and an unzipped size is known before it is reached."""

import gzip
import json
import random

import pytest
from readers import STORED

import fabricsim as fs
from fabricsim.files import content
from fabricsim.files.text import read_text
from fabricsim.traces.files import load_trace

ROWS = {
    "csv": lambda count: "a,b\r\n" + "10,200\r\n \r\n" * count,
    "jsonl": lambda count: '{"tokens": 1, "more": {"b": 2}}\n' * count,
    "json": lambda count: json.dumps([{"tokens": 1, "ids": [1, 2]}] * count, indent=1),
}


@pytest.mark.parametrize("form", ROWS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_rows_are_counted_exactly(form, encoding, tmp_path):
    (path := tmp_path / "rows").write_bytes(ROWS[form](30_000).encode(encoding))
    assert read_text(path, 2**30, 30_000)
    with pytest.raises(fs.InputError, match="limit of 29,999 rows"):
        read_text(path, 2**30, 29_999)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_file_is_judged_by_its_start(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(content, "COUNTED_BYTES", 2**16)
    (path := tmp_path / "rows").write_bytes(pack(b"1234567\n" * 100_000))
    counts = content.count_lines(path, 2**30)
    assert content.holds_more(path, 99_999, counts)
    assert sum(count for _, count in counts) == 100_000 - 2**16 // 8
    assert not content.holds_more(path, 100_000, content.count_lines(path, 2**30))


def test_an_unzipped_size_is_refused_within_the_first_window(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "_WINDOW_BYTES", 2**17)
    text = random.Random(0).randbytes(2**20).hex().encode()
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(text, 1))
    assert b"".join(content.chunks(path, len(text))) == text
    read = []
    with pytest.raises(fs.InputError, match="once unzipped"):
        read.extend(content.chunks(path, len(text) - 1))
    assert sum(map(len, read)) <= 2**17


def test_a_bomb_behind_honest_content(tmp_path):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(random.Random(0).randbytes(2**20), 1))
    with path.open("ab") as file:
        file.write(gzip.compress(bytes(2**22)) * 20)
    with pytest.raises(fs.InputError, match="expands past the limit"):
        list(content.chunks(path, 2**30))


@pytest.mark.parametrize(
    ("limit", "start", "item"),
    [
        ("profiler.events.MAX_OPS", '{"traceEvents": [', '{"ph": "X", "cat": "kernel", "ts": "damaged"},'),
        ("profiler.events.MAX_OPS", '{"traceEvents":[', '{"ph":"X","cat":"kernel","ts":"damaged"},'),
        ("chakra.reader.MAX_NODES", '{"workload_graph": [', '{"Id": 1, "NodeType": "damaged"},'),
    ],
)
def test_an_import_counts_before_it_meets_the_first_item(limit, start, item, write, tmp_path, monkeypatch):
    monkeypatch.setattr(f"fabricsim.traces.{limit}", 5)
    for count, message in ((5, "event 0|is not a type"), (6, "limit of 5")):
        with pytest.raises(fs.InputError, match=message):
            fs.import_trace(write("a.json", start + item * count + "{}]}"), tmp_path / "out.json")


def test_protobuf_nodes_are_counted_unparsed(tmp_path, monkeypatch):
    path = fs.export_trace(STORED / "run.trace.json", tmp_path).files[0]
    monkeypatch.setattr("fabricsim.traces.chakra.reader.MAX_NODES", 2)
    monkeypatch.setattr("fabricsim.traces.chakra.reader._node", lambda *_: pytest.fail("a node was parsed"))
    with pytest.raises(fs.InputError, match="limit of 2 nodes"):
        fs.import_trace(path, tmp_path / "out.json")


def test_a_trace_s_ops_are_counted_unparsed(tmp_path, monkeypatch):
    monkeypatch.setattr("fabricsim.traces.files.MAX_OPS", 2)
    (tmp_path / "a.json").write_text((STORED / "run.trace.json").read_text() + "damaged")
    with pytest.raises(fs.InputError, match="limit of 2 ops"):
        load_trace(tmp_path / "a.json")


def test_import_says_when_its_trace_is_too_long_to_replay(write, tmp_path, monkeypatch):
    monkeypatch.setattr("fabricsim.traces.limits.MAX_STEPS", 7)
    path = write("a.json", {"ngpus": 4, "workload_graph": [{"Id": n, "NodeType": 4, "runtime": 1} for n in (1, 2)]})
    assert "runs 8 ops over all ranks" in fs.import_trace(path, tmp_path / "out.json").warnings[-1]
