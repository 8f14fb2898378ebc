"""Each measured series with the system, library and GPUs that stand for it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabricsim.collectives.operation import Operation
from fabricsim.files.columns import Account
from fabricsim.files.json_files import starts_as_json
from fabricsim.files.text import read_text
from fabricsim.spec import presets
from fabricsim.spec.errors import InputError
from fabricsim.spec.library import Library
from fabricsim.spec.resolve import Source
from fabricsim.spec.scenario import Overrides, System, load_library, load_system
from fabricsim.spec.units import ceil_div
from fabricsim.study.benchmark import OPS, place, split_overrides
from fabricsim.study.measured.json_logs import read_json_log
from fabricsim.study.measured.logs import is_log, read_log
from fabricsim.study.measured.series import Hints, Series
from fabricsim.study.measured.tables import MAX_FILE_BYTES, read_table


def _quad(planes: int) -> dict[str, Any]:
    """Four GPUs wired to each other, with 200 Gb/s NICs."""
    mesh = {"kind": "full-mesh", "planes": planes}
    return {"gpus": 4, "domain": 4, "fabric.layout": mesh, "scale_out.link.rate": "200 Gb/s"}


# Measured systems with no preset of their own: the nearest one, and what differs.
_SYSTEMS: dict[str, tuple[str, dict[str, Any]]] = {
    "hgx-h800": ("hgx-h100", {"fabric.layout.planes": 8}),
    "8-gpu-node": ("hgx-h100", {}),
    "gh200-quad": ("hgx-h200", _quad(6)),
    "alps-gh200": ("hgx-h200", _quad(6)),
    "polaris-a100": ("hgx-a100", _quad(4) | {"scale_out.layout.gpus_per_nic": 2}),
}
# Libraries with no profile of their own, and the one that is scored in their place.
STAND_INS = {"rccl": "nccl", "uccl": "deepep", "pplx": "deepep"}


@dataclass(frozen=True, eq=False)
class Case:
    series: Series
    system: System
    library: Library
    gpus: tuple[int, ...]

    @property
    def operations(self) -> list[Operation]:
        return [point.on(self.gpus) for point in self.series.points]

    @property
    def crosses(self) -> bool:
        span = self.system.topology.domain_gpus
        return min(self.gpus) // span != max(self.gpus) // span


@dataclass
class Cases:
    """Reads files into `found`. `topology` and `library` replace what the files name."""

    topology: Source | None = None
    library: Source | None = None
    overrides: Overrides | None = None
    flagged: bool = False
    hints: Hints = field(default_factory=Hints)
    found: list[Case] = field(default_factory=list)
    account: Account = field(default_factory=Account)
    # Rows that cannot be scored, by the reason.
    left_out: Counter[str] = field(default_factory=Counter)
    _systems: dict[str, System] = field(default_factory=dict)
    _libraries: dict[str, Library] = field(default_factory=dict)

    @property
    def names_network(self) -> bool:
        return self.topology is not None or any(key.startswith("scale_out") for key in self.overrides or {})

    def read(self, paths: Sequence[Path]) -> None:
        for path in paths:
            for series in self._series(path):
                if reason := self._obstacle(series):
                    self.left_out[reason] += len(series.points)
                else:
                    self.found.append(self._case(series))
        if not self.found:
            raise InputError("nothing can be scored: " + "; ".join(self.left_out or ["give a table or a log"]))

    def _series(self, path: Path) -> list[Series]:
        text = read_text(path, MAX_FILE_BYTES)
        # A job's output may start with JSON of its launcher's.
        if not (is_text := is_log(text)) and not starts_as_json(text):
            return read_table(path, text, self.hints, self.account)
        if self.hints.columns:
            self.account.warnings.append(f"{path}: --column is for tables, and is not used on this log")
        if is_text:
            return read_log(str(path), text, self.hints, self.account)
        return read_json_log(path, text, self.hints, self.account)

    def _obstacle(self, series: Series) -> str | None:
        if series.flag and not self.flagged:
            return "flagged as unreliable; --flagged scores them"
        if series.op not in OPS:
            return f"the operation '{series.op}' is not simulated"
        if self.topology is None and not series.system:
            raise InputError(f"{series.place}: does not say which system it ran on; name it with --topology")
        if self.topology is None and series.system not in (*_SYSTEMS, *presets.preset_names("topology")):
            return f"no preset describes '{series.system}'; name one with --topology"
        if self.library is None and library_name(series) not in presets.preset_names("library"):
            return f"no profile describes '{series.library}'; name one with --library"
        return None

    def _case(self, series: Series) -> Case:
        source, changes = (self.topology, {}) if self.topology else _SYSTEMS.get(series.system, (series.system, {}))
        for_topology, for_library = split_overrides(self.overrides)
        links = series.fabric.split("+")
        if self.topology is None and links[0] in ("ib", "roce", "rdma"):
            changes = changes | {"domain": 1, "host": 1}
        if self.topology is None and "roce" in links:
            usual = self._system(source, changes).topology.scale_out
            if usual:
                layout, rate = {"kind": usual.layout.kind}, {"rate": f"{usual.link.rate_Bps} B/s"}
                changes = changes | {"scale_out": {"extends": "roce-400", "layout": layout, "link": rate}}
        changes = {**changes, **for_topology}
        system = self._system(source, changes)
        topology = system.topology
        full_nodes = ceil_div(series.ranks, topology.host or topology.domain or series.ranks)
        # Where GPUs have no servers, or stand alone, a count of nodes says nothing of their places.
        nodes = series.nodes if series.nodes and (topology.host or topology.domain or 1) > 1 else full_nodes
        try:
            gpus = place(series.ranks, nodes if topology.domain else None, topology)
        except InputError as error:
            raise InputError(f"{series.place}: {error}") from None
        if max(gpus) >= topology.gpus:
            span = topology.domain or 1
            system = self._system(source, changes | {"gpus": (max(gpus) // span + 1) * span})
        name = self.library or library_name(series)
        key = repr((name, source))
        if key not in self._libraries:
            self._libraries[key] = load_library(name, system, for_library)
        return Case(series, system, self._libraries[key], gpus)

    def _system(self, source: Source, changes: Overrides) -> System:
        key = repr((source, changes))
        if key not in self._systems:
            self._systems[key] = load_system(source, changes)
        return self._systems[key]


def library_word(series: Series) -> str:
    """'nccl-2.29.2' and 'nccl (sharp)' are both nccl."""
    return re.split(r"[^a-z]", series.library.replace("tensorrt", "trtllm"), maxsplit=1)[0]


def library_name(series: Series) -> str:
    return STAND_INS.get(library_word(series), library_word(series))
