"""Results, traces and calibrations share one reader, and so its spellings and refusals."""

import gzip
import os
import threading

import pytest
from readers import STORED

import fabricsim as fs
from fabricsim.compute.calibration import load_calibration
from fabricsim.files.json_files import read_json
from fabricsim.traces.files import load_trace

READ = {
    "result/result.json": lambda path: fs.load(path).to_dict(),
    "run.trace.json": load_trace,
    "calibration.json": load_calibration,
}


@pytest.fixture(params=READ)
def name(request):
    return request.param


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_however_it_is_saved(name, encoding, pack, tmp_path):
    (tmp_path / "a.json").write_bytes(pack((STORED / name).read_text().replace("\n", "\r\n").encode(encoding)))
    assert READ[name](tmp_path / "a.json") == READ[name](STORED / name)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ('"format": 1, "format": 1', "the key 'format' is given twice"),
        ('"format": 1, "x": NaN', "NaN, which is not a finite number"),
        ('"format": 1, "x": -1e999', "-1e999, which is not a finite number"),
        ('"format": 1, "x": ' + "[" * 100 + "]" * 100, "limit of 100 levels"),
        ('"format": 1, "x": ' + "9" * 5000, "a number too long"),
        ('"format": 2', "reads format 1, not 2; upgrade"),
        ('"format": true', "reads format 1, not True; write 1"),
        ('"format" 1', r"a\.json:\d+: not valid JSON"),
    ],
    ids=lambda value: value[:25],
)
def test_refusals(name, start, message, tmp_path):
    (tmp_path / "a.json").write_text((STORED / name).read_text().replace('"format": 1', start, 1))
    with pytest.raises(fs.InputError, match=message):
        READ[name](tmp_path / "a.json")


@pytest.mark.parametrize("shift", range(4))
def test_brackets_and_escapes_in_text_are_not_nesting(shift, tmp_path):
    """The text is long enough to be cut, at each place in its pattern."""
    (tmp_path / "a.json").write_text(" " * shift + '{"a": "' + '\\"[[' * 40_000 + '"}')
    assert read_json(tmp_path / "a.json", 2**20, "") == {"a": '"[[' * 40_000}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_result_loads_from_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    content = (STORED / "result/result.json").read_bytes()
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[content], daemon=True).start()
    assert fs.load(tmp_path / "pipe").network.delivered_bytes == 3 * 65536


def test_a_result_with_a_value_of_the_wrong_type(write):
    text = (STORED / "result/result.json").read_text().replace('"compute": 0.0', '"compute": "none"')
    with pytest.raises(fs.InputError, match="not a whole result"):
        fs.load(write("a.json", text))
