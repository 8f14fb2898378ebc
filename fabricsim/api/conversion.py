"""Converting another simulator's topology."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fabricsim.api.recording import Recorded, remembering_inputs
from fabricsim.files.ownership import sealed
from fabricsim.files.paths import home_expanded, is_file
from fabricsim.files.writing import check_output, write_output
from fabricsim.results.header import header
from fabricsim.spec.document import MAX_FILE_BYTES, parse_value
from fabricsim.spec.errors import InputError
from fabricsim.spec.peers import read_peer
from fabricsim.spec.recognise import refuse_known_format
from fabricsim.spec.resolve import FORMAT
from fabricsim.spec.scenario import load_system
from fabricsim.topology.wiring import Wiring


@dataclass(frozen=True, repr=False)
class Conversion(Recorded):
    """The `topology` as a mapping and as YAML `text`, what was `assumed`, and what of the file was `unused`."""

    peer: str
    topology: dict[str, Any]
    text: str
    assumed: list[str]
    unused: list[str]
    path: Path | None

    def to_dict(self) -> dict[str, Any]:
        found = {"peer": self.peer, "topology": self.topology, "assumed": self.assumed, "unused": self.unused}
        return header("convert") | found | {"file": self.path and str(self.path)}

    def __repr__(self) -> str:
        lines = [f"{self.path}: {self.topology['gpus']} GPUs, from {self.peer}"]
        lines += [f"assumed: {each}" for each in self.assumed] + [f"not used: {each}" for each in self.unused]
        return "\n".join(lines) if self.path else self.text.rstrip()


def _fits_in_a_file(text: str) -> bool:
    try:
        return len(text.encode()) <= MAX_FILE_BYTES and parse_value(text, "") is not None
    except InputError:
        return False


@remembering_inputs
def convert(file: str | Path, output: str | Path | None = None) -> Conversion:
    """A topology of SimAI, ASTRA-sim or htsim as one of ours. With `output`, it is also written there."""
    path, target = home_expanded(file), check_output(output, "topology") if output else None
    if not is_file(path):
        raise InputError(f"no such file: {path}; check the path")
    if (found := read_peer(path)) is None:
        refuse_known_format(path)
        raise InputError(f"{path}: not a topology of SimAI, ASTRA-sim or htsim; give one of those")
    Wiring(load_system(path))
    topology = found.as_topology(path)
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    keys = {"format": FORMAT} | {key: value for key, value in topology.items() if key != "sources"}
    body = yaml.dump(keys, Dumper=dumper, sort_keys=False, default_flow_style=None, width=116)
    body += yaml.dump({"sources": topology["sources"]}, Dumper=dumper, sort_keys=False)
    text = sealed(f"# Converted by fabricsim from {found.peer}. `caveat` says what was assumed.\n{body}")
    if target:
        if not _fits_in_a_file(text):
            raise InputError(
                f"{path}: its links pass the limits of a YAML file; write `extends: {path}` in one instead"
            )
        write_output(target, text, "topology")
    return Conversion(found.peer, topology, text, found.assumed, found.unused, target)
