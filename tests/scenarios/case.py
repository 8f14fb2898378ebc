"""A scenario as a user would have it: files in a folder, and a seed."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

import yaml


class Case(NamedTuple):
    topology: Path
    workload: Path
    seed: int

    @classmethod
    def write(cls, folder, files, seed):
        """Text is written as it is, and anything else as JSON or YAML by its name's suffix."""
        folder = Path(folder).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            if name.endswith(".json"):
                content = json.dumps(content)
            elif name.endswith(".yaml"):
                content = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=120)
            (folder / name).write_text(content)
        return cls(folder / "topology.yaml", folder / "workload.yaml", seed)

    @property
    def command(self):
        return shlex.join(["fabricsim", "run", str(self.topology), str(self.workload), "--seed", str(self.seed)])

    @property
    def has_random_loss(self):
        system = yaml.safe_load(self.topology.read_text())
        links = [system[name]["link"] for name in ("fabric", "scale_out") if name in system]
        return any("ber" in each or "frame_loss" in each for each in [*links, *system.get("faults", [])])
