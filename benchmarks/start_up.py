"""What a run costs before it simulates anything, back to back with a checkout of the first release.

python benchmarks/start_up.py RELEASE [--parts runs wiring compiling]
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from against_htsim import Row, write_inputs
from measure import LEAF_SPINE, Measured, measure

REPEATS = 9
LAYOUTS = {
    "leaf-spine, 4 planes": "{kind: leaf-spine, gpus_per_leaf: 64, spines: 64, planes: 4}",
    "single tier": "{kind: single-tier}",
}
# Prints the CPU seconds of wiring and routing a topology, with its imports done.
WIRE = """
import sys, time
from fabricsim.spec.scenario import load_system
from fabricsim.topology.wiring import Wiring
system = load_system(sys.argv[1])
start_s = time.process_time()
Wiring(system)
print(time.process_time() - start_s)
"""


class Checkouts:
    """The release and this one. Both keep their bytecode in the scratch folder."""

    def __init__(self, release: Path, scratch: Path) -> None:
        self.roots, self.scratch = (release.resolve(), Path(__file__).resolve().parents[1]), scratch

    def python(self, *arguments: str, **environment: str) -> list[Measured]:
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(self.scratch / "bytecode")}
        command = [sys.executable, *arguments]
        return [measure(command, self.scratch, PYTHONPATH=str(root), **environment) for root in self.roots]


def report(name: str, pairs_s: list[list[float]], more: str = "") -> None:
    release_s, now_s = map(statistics.median, zip(*pairs_s, strict=True))
    share = statistics.median(now / release for release, now in pairs_s)
    print(f"{name}: {release_s:.2f} CPU s in the release, {now_s:.2f} now ({share:.2f} of it){more}", flush=True)


def runs(checkouts: Checkouts) -> None:
    write_inputs(Row("all-to-all", 64, 16, False), checkouts.scratch)
    for name, arguments in {
        "--help": ["--help"],
        "one flow on sue-72": ["run", "sue-72", "pair", "--json"],
        "one flow on leaf-spine-256.yaml": ["run", LEAF_SPINE, "pair", "--json"],
        "65,280 flows of 64 B from a .cm file": ["run", LEAF_SPINE, "flows.yaml", "--json"],
        "one request served": ["run", "sue-72", "llama-70b-chat", "--set", "requests.count=1", "--json"],
    }.items():
        # The first of each fills the caches.
        _, *pairs = (checkouts.python("-m", "fabricsim", *arguments) for _ in range(1 + REPEATS))
        report(name, [[run.cpu_s for run in pair] for pair in pairs])


def wiring(checkouts: Checkouts) -> None:
    def wire(name: str, topology: str) -> None:
        (checkouts.scratch / "topology.yaml").write_text(topology, encoding="utf-8")
        release, now = checkouts.python("-c", WIRE, "topology.yaml")
        report(name, [[release.json, now.json]], f"; {release.peak_mib:.0f} and {now.peak_mib:.0f} MiB")

    fabric = "gpus: {}\nfabric: {{link: {{rate: 800 Gb/s}}, layout: {}}}"
    wire("sue-1024", "extends: sue-1024")
    wire("1,024 GPUs, leaf-spine", fabric.format(1024, "{kind: leaf-spine, gpus_per_leaf: 32, spines: 32}"))
    wire("8,192 GPUs, servers on rails", "extends: hgx-h100\ngpus: 8192")
    for name, layout in LAYOUTS.items():
        wire(f"8,192 GPUs, {name}", fabric.format(8192, layout))
    wire("4,096 GPUs, torus", fabric.format(4096, "{kind: torus, dims: [16, 16, 16]}"))


def compiling(checkouts: Checkouts) -> None:
    empty = str(checkouts.scratch / "cache")
    pair = checkouts.python("-m", "fabricsim", "run", "sue-72", "pair", FABRICSIM_CACHE=empty)
    report("first run, which compiles the core", [[run.cpu_s for run in pair]])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (runs, wiring, compiling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            parts[part](Checkouts(options.release, Path(folder)))
