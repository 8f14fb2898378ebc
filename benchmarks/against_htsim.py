"""fabricsim against htsim: whole processes, back to back, on the same flows and a matching transport.

    python benchmarks/against_htsim.py --roce PATH/htsim_roce --uec PATH/htsim_uec [--rows permutation incast]

`--roce` is Broadcom/csg-htsim's program and `--uec` is ultraethernet/uet-htsim's.
"""

import argparse
import re
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from measure import LEAF_SPINE, Measured, fabricsim, measure

from fabricsim.runtime.traffic.flows import pattern_flows

# htsim stops its clock when the last ACK is back: 4 links and 3 switches for 64 B.
ACK_RETURN_US = 2.00256


class Row(NamedTuple):
    pattern: str
    size_bytes: int
    radix: int
    # Whether it runs long enough to count for speed.
    timed: bool
    # A run of a second is at the mercy of a shared machine, so the pair with the median ratio is shown.
    repeats: int = 1


ROWS = {
    "flow-4k": Row("pair", 2**12, 16, False),
    "flow-16m": Row("pair", 2**24, 16, False),
    "incast": Row("incast", 2**20, 16, False),
    "permutation": Row("permutation", 2**24, 16, True, 3),
    "all-to-all-64k": Row("all-to-all", 2**16, 16, True),
    "all-to-all-256k": Row("all-to-all", 2**18, 16, True),
    "permutation-1024": Row("permutation", 2**24, 32, True),
}
HTSIM_FLAGS = {
    "roce": "-mtu 4096 -queue_type lossless_input -pfc_thresholds 64 80 -q 100000 -paths 1 -seed 1",
    "uec": "-mtu 4160 -sender_cc_only -paths 64",
}
MATCHING = {
    "roce": {
        "fabric.flow_control": "{kind: pfc, xon: 262144 B, xoff: 327680 B}",
        "fabric.transport": "{kind: go-back-n, ack_spacing: 4096 B}",
        "fabric.routing": "ecmp",
    },
    "uec": {
        "fabric.flow_control": "none",
        "fabric.transport": "{kind: selective, congestion_control: nscc, trim_above: 417 kB}",
        "fabric.routing": "spray",
    },
}


def write_inputs(row: Row, folder: Path) -> None:
    hosts = row.radix**2
    flows = pattern_flows(row.pattern, hosts, row.size_bytes, seed=0)
    lines = [f"Nodes {hosts}", f"Connections {len(flows.src)}"]
    # htsim serves a host's flows in the file's order. This is fabricsim's: from the next rank on.
    pairs = sorted(zip(flows.src, flows.dst, strict=True), key=lambda pair: (pair[0], (pair[1] - pair[0]) % hosts))
    for number, (src, dst) in enumerate(pairs, start=1):
        lines.append(f"{src}->{dst} id {number} start 0 size {row.size_bytes}")
    (folder / "flows.cm").write_text("\n".join(lines) + "\n")
    (folder / "flows.yaml").write_text("kind: traffic\nfile: flows.cm\n")
    tier = f"Downlink_speed_Gbps 800\nRadix_Down {row.radix}\nDownlink_Latency_ns 200\nSwitch_Latency_ns 400\n"
    (folder / "fabric.topo").write_text(
        f"Nodes {hosts}\nTiers 2\nPodsize {hosts}\n\nTier 0\n{tier}Radix_Up {row.radix}\n\nTier 1\n{tier}"
    )


def run_htsim(program: Path, transport: str, row: Row, folder: Path) -> tuple[Measured, float]:
    flags = f"-nodes {row.radix**2} -topo fabric.topo -tm flows.cm -linkspeed 800000 -end 5000 -strat ecmp_host"
    run = measure([str(program.resolve()), *flags.split(), *HTSIM_FLAGS[transport].split()], folder)
    return run, max(float(time_us) for time_us in re.findall(r"finished at ([\d.]+)", run.output))


def run_ours(transport: str, row: Row, folder: Path) -> tuple[Measured, float]:
    size = {"gpus": row.radix**2, "fabric.layout.gpus_per_leaf": row.radix, "fabric.layout.spines": row.radix}
    run = fabricsim("run", LEAF_SPINE, str(folder / "flows.yaml"), "--json", settings=size | MATCHING[transport])
    return run, run.json["time_s"] * 1e6 + ACK_RETURN_US


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--roce", type=Path)
    parser.add_argument("--uec", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    programs = {name: getattr(options, name) for name in MATCHING if getattr(options, name)}
    if not programs:
        parser.error("give --roce, --uec or both")
    fabricsim("run", LEAF_SPINE, "pair")  # compiles the core if need be
    print("| Row | Transport | Completion, us: htsim | ours | CPU s: htsim | ours | Ratio | MiB: htsim | ours |")
    print("|---" * 9 + "|")
    ratios = []
    for name in options.rows:
        for transport, program in programs.items():
            with tempfile.TemporaryDirectory() as folder:
                write_inputs(ROWS[name], Path(folder))
                arguments = transport, ROWS[name], Path(folder)
                pairs = [(*run_htsim(program, *arguments), *run_ours(*arguments)) for _ in range(ROWS[name].repeats)]
            pairs.sort(key=lambda pair: pair[0].cpu_s / pair[2].cpu_s)
            theirs, their_us, ours, our_us = pairs[len(pairs) // 2]
            ratio = theirs.cpu_s / ours.cpu_s
            ratios += [ratio] if ROWS[name].timed else []
            cells = f"{their_us:.3f} | {our_us:.3f} | {theirs.cpu_s:.2f} | {ours.cpu_s:.2f} | {ratio:.1f}x"
            print(f"| {name} | {transport} | {cells} | {theirs.peak_mib:.0f} | {ours.peak_mib:.0f} |", flush=True)
    if ratios:
        print(
            f"Speed on the long rows: geometric mean {statistics.geometric_mean(ratios):.1f}x, least {min(ratios):.1f}x"
        )


if __name__ == "__main__":
    main()
