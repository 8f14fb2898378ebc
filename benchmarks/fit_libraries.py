"""Fit the shipped library profiles, and print their values. docs/validation.md has the method.

The fit uses the formula alone; `fabricsim validate` then scores the values with packets.

Usage: python benchmarks/fit_libraries.py [FOLDER]    (default: $FABRICSIM_DATA)
The folder holds measured/collectives.csv and measured/moe_all_to_all.csv.
"""

import os
import sys
from pathlib import Path

from fabricsim.spec.base import file_key
from fabricsim.spec.scenario import load_library, load_system
from fabricsim.study.measured.calibrate import spell
from fabricsim.study.measured.cases import Cases, library_word
from fabricsim.study.measured.fit import fit, fitted_values_of, with_values
from fabricsim.study.measured.score import OTHER_NETWORKS

HELD_OUT = (4, 10, 32, 72, 128, 256)
# Published, or shown by no measurement.
FIXED = {("ll", "efficiency"), ("p2p-ll", "efficiency"), ("p2p-ll", "network_sync_ps"), ("p2p", "network_sync_ps")}
FIXED |= {("nvls-tree", "network_efficiency")}
NCCL = ["all", "ll", "ll128", "simple", "tree-ll", "tree", "nvls", "nvls-tree", "p2p-ll", "p2p"]
ALL_REDUCE, FRAMEWORKS = ["one-shot", "two-shot"], ("vllm", "sglang", "trtllm")


def experts(*forms):
    return [f"{form}-{op}" for form in forms for op in ("dispatch", "combine")]


# The profile, its protocols, and the libraries whose rows they are fitted to. Later ones extend earlier ones.
STAGES = [
    ("nccl", NCCL, ("nccl",)),
    ("deepep", experts("low-latency", "normal"), ("deepep",)),
    ("custom", ALL_REDUCE + experts("one-sided", "two-sided"), FRAMEWORKS),
    *((name, ALL_REDUCE, (name,)) for name in FRAMEWORKS),
]


def usable(case):
    series = case.series
    if series.ranks in HELD_OUT or any(name in series.fabric for name in OTHER_NETWORKS):
        return False
    # Each is two to three times slower than its own source's other runs allow.
    if series.op == "send_recv" and series.nodes == 10:
        return False
    if (series.op, series.ranks, series.points[0].algorithm) == ("dispatch", 64, "normal"):
        return False
    # Inside a domain `noisy` means an outlier or two, which the robust loss shrugs off.
    return not series.flag or (series.flag == "noisy" and not case.crosses and len(series.points) > 2)


def main(folder):
    cases = Cases(flagged=True)
    cases.read([folder / "measured" / name for name in ("collectives.csv", "moe_all_to_all.csv")])
    inherited = {}
    for name, protocols, words in STAGES:
        library = with_values(load_library(name, load_system("hgx-h100")), inherited)
        parameters = [each for each in fitted_values_of(library, protocols) if each[:2] not in FIXED]
        own = [case for case in cases.found if usable(case) and library_word(case.series) in words]
        own = [case for case in own if name not in FRAMEWORKS or case.series.op == "all_reduce"]
        library = fit(own, library, parameters)
        inherited |= {each: each.of(library) for each in parameters if each.protocol not in ALL_REDUCE}
        for each in parameters:
            holder = f"generations.{each.generation}.factors" if each.generation else "protocols"
            value = spell(each.attribute, each.of(library))
            print(f"{name} {holder}.{each.protocol}.{file_key(each.attribute)}: {value}", flush=True)


if __name__ == "__main__":
    data = sys.argv[1] if len(sys.argv) > 1 else os.environ.get("FABRICSIM_DATA")
    if not data:
        sys.exit(__doc__)
    main(Path(data))
