"""Files as people save and type them give the same result as clean ones."""

import gzip
from pathlib import Path

import pytest
from readers import READERS

import fabricsim as fs
from fabricsim.files.content import text_chunks
from fabricsim.files.text import read_text
from fabricsim.spec.scenario import load_system

SAVED = [
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: text.encode("utf-16"),
    lambda text: text.encode("utf-16-be"),
    lambda text: text.encode("utf-32"),
    lambda text: gzip.compress(text.encode("utf-16")),
]


@pytest.mark.parametrize("name", READERS)
def test_encodings_and_line_ends(name, tmp_path):
    read, text = READERS[name]
    found = []
    for save in [str.encode, *SAVED]:
        (tmp_path / name).write_bytes(save(text))
        found.append(repr(read(tmp_path / name)))
    assert found[0] != "None"
    assert set(found) == {found[0]}


@pytest.mark.parametrize("line", ["0.25 µs", "“Größe” \u2013 €5", "\x1b[31m# size count\x1b[0m", "1\u00a0000;É"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_odd_characters_early_or_late(line, encoding, tmp_path):
    for text in (f"{line}\ngpus: 8\n", "1,2\n" * 60_000 + line):
        (tmp_path / "a").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a", 2**20) == text


def fabric(write, text):
    return load_system(write("a.yaml", f"extends: roce-256\nfabric:\n  {text}\n")).topology.fabric


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("link: {rate: 800 Gb/s}", "link: {rate: 800Gbps}"),
        ("link: {rate: 800 Gb/s}", "link: {rate: 800 Gbit/s}"),
        ("link: {rate: 800 Gb/s}", "link: {rate: 100 GB/s}"),
        ("link: {frame_loss: 0.000000001}", "link: {frame_loss: 1e-9}"),
        ("switch: {latency: 250 ns}", "switch: {latency: 0.25us}"),
        ("switch: {latency: 250 ns}", "switch: {latency: 0.25 µs}"),
        ("link: {frame_loss: 0.001}", "link: {frame_loss: 0.1%}"),
        ("switch: {ports: 1000}", "switch: {ports: 1e3}"),
        ("switch: {latency: 250 ns}", "switch:\u00a0{latency:\u00a0250\u00a0ns}\n```"),
        ("flow_control: credit", "flow_control: CREDIT"),
        ("link_retry: true", "link_retry: on"),
        ("link_retry: false", "link_retry: OFF"),
        ("switch: {latency: 9 ns}\n  endpoint: {latency: 9 ns}", "switch: &a {latency: 9 ns}\n  endpoint: {<<: *a}"),
    ],
)
def test_yaml_spellings(clean, typed, write):
    assert fabric(write, typed) == fabric(write, clean)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("switch:\n    # latency: 1 us", "a.yaml:3: fabric.switch: has no value"),
        ("link: {rate: 800 gb/s}", "a.yaml:3.*ambiguous"),
        ("routing: ecmp\n  routing: spray", "a.yaml:4.*duplicate key"),
    ],
)
def test_what_is_ambiguous_is_refused(typed, cause, write):
    with pytest.raises(fs.InputError, match=cause):
        fabric(write, typed)


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59,1200,10\n2023-11-17 00:00:01.5,7,8\n",
        "Monday\n\ntimestamp;contexttokens;output tokens\n17.11.2023 00:00:01,5;7;8\n\n16.11.2023 23:59:59;1.200;10\n",
        "Timestamp,Prompt tokens,Output tokens\n11/16/2023 11:59:59 PM,1200,10\n11/17/2023 12:00:01.5 AM,7,8\n",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n16 Nov 2023 23:59:59,1200,10\n17 Nov 2023 00:00:01.5,7,8\n",
        "arrived_at;num_prefill_tokens;num_decode_tokens\n3,5;7;8\n1;1200;10\n",
    ],
)
def test_request_files(text, write, tmp_path):
    write("requests.csv", text)
    rows = READERS["requests.csv"][0](tmp_path / "requests.csv")
    assert (list(rows.arrival_s), list(rows.prompt_tokens), list(rows.output_tokens)) == ([0, 2.5], [1200, 7], [10, 8])


def test_utf_8_that_comes_late_in_a_stream_is_read_as_such(write):
    text = "kernel\n" * 20_000 + "größe 注意\n"
    assert "".join(text_chunks(Path(write("late.txt", text)), 2**20)) == text
