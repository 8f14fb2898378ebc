import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from network.networks import alone, plain, send, study

from fabricsim.network.fast import cache
from fabricsim.network.fast.microbenchmark import Microbenchmark

OPERATION = send(0, 1, 100_000)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FABRICSIM_FAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def runs(folder, monkeypatch):
    """Grows by one for each packet run."""
    made, simulate = [], Microbenchmark._simulate
    monkeypatch.setattr(Microbenchmark, "_simulate", lambda *arguments: made.append(1) or simulate(*arguments))
    return made


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_warm_cache_runs_no_packets_and_agrees(runs):
    assert alone(plain(), OPERATION) == alone(plain(), OPERATION) == alone(plain(), send(3, 1, 100_000))
    # The last goes from a higher GPU to a lower one.
    assert len(runs) == 2


def test_the_key_is_what_decides_the_result(runs):
    usual = alone(study("sue-256", 4), OPERATION)
    assert alone(study("sue-256", 4, link__frame_loss=1e-12), OPERATION) == usual
    assert len(runs) == 1
    assert alone(study("sue-256", 4, switch__latency="350 ns"), OPERATION).time_ps == usual.time_ps + 100_000


def test_other_code_has_other_entries(runs, monkeypatch):
    alone(plain(), OPERATION)
    monkeypatch.setattr(cache, "code_version", lambda: "newer")
    alone(plain(), OPERATION)
    assert len(runs) == 2


@pytest.mark.parametrize(
    "damage", [lambda good: b"", lambda good: good[:-8], lambda good: good[:40] + b"\xff" + good[41:]]
)
def test_a_damaged_entry_is_made_again(folder, damage):
    expected = alone(plain(), OPERATION)
    stored = {path: path.read_bytes() for path in entries(folder)}
    for path, good in stored.items():
        path.write_bytes(damage(good))
    assert alone(plain(), OPERATION) == expected
    assert stored == {path: path.read_bytes() for path in entries(folder)} != {}


def test_entries_unused_for_a_month_are_deleted_and_nothing_else(folder):
    ages_days = {f"{'a' * 12}/{'0' * 32}": 31, f"{'a' * 12}/{'1' * 32}": 29, f"{'a' * 12}/notes": 99, "mine/data": 99}
    for name in ages_days:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    for name, days in (ages_days | {".": 2}).items():
        os.utime(folder / name, (time.time() - days * 86_400,) * 2)
    alone(plain(), OPERATION)
    assert [(folder / name).exists() for name in ages_days] == [False, True, True, True]


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert alone(plain(), OPERATION) == alone(plain(), OPERATION, "packet")


def test_a_writer_that_is_killed_leaves_no_entry(folder, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", die)
        alone(plain(), OPERATION)
    assert not entries(folder)


def test_parallel_writers_leave_whole_entries(folder):
    script = (
        "import numpy as np; from fabricsim.network.fast.cache import cached\n"
        "for n in range(200): assert (cached(str(n), lambda: np.full(9999, n * 1.0)) == np.full(9999, n)).all()"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(entries(folder)) == 200
    assert all(cache.cached(str(number), pytest.fail)[-1] == number for number in range(200))
