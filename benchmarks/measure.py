"""Running a command as a whole process and measuring it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

LEAF_SPINE = str(Path(__file__).with_name("leaf-spine-256.yaml"))


class Measured(NamedTuple):
    output: str
    cpu_s: float
    wall_s: float
    peak_mib: float

    @property
    def json(self) -> Any:
        return json.loads(self.output)


def measure(command: list[str], folder: Path | None = None, **environment: str) -> Measured:
    with tempfile.TemporaryFile("w+") as output:
        start_s = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}")
        output.seek(0)
        peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return Measured(output.read(), usage.ru_utime + usage.ru_stime, time.perf_counter() - start_s, peak_mib)


def fabricsim(*arguments: str, settings: dict[str, Any] | None = None, **environment: str) -> Measured:
    changes = [f"--set={key}={value}" for key, value in (settings or {}).items()]
    # An installed package has its bytecode, so a checkout must be allowed to keep its own.
    return measure([sys.executable, "-m", "fabricsim", *arguments, *changes], PYTHONDONTWRITEBYTECODE="", **environment)
