"""The fast fidelity against the packet fidelity on generated scenarios: python benchmarks/fidelity_fuzz.py

Exits with status 1 if any scenario offends. The scenarios and the comparison are those of tests/scenarios/.
"""

import argparse
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from scenarios import scenario
from scenarios.comparison import SEEDS, TOLERANCE, compare
from scenarios.key_counts import count_keys
from scenarios.runs import FAST_MODES, HANG_CPU_S

RUN_OFFENCES = ("traceback", "hang", "lost bytes", "bad breakdown", "bad figure", "invalid input")
PAIR_OFFENCES = ("status mismatch", "unwarned gap")
PERCENTILES = (50, 90, 99, 100)
MAX_CPU_RATIO = 2


def row(label, text):
    print(f"  {label:<34}{text}")


def listed(label, numbers):
    row(label, f"{len(numbers)}" + (f": {' '.join(map(str, numbers))}" if numbers else ""))


def share(label, flags):
    row(label, f"{sum(flags)} ({np.mean(flags):.1%})")


def spread(label, values, form):
    if values:
        points = zip(PERCENTILES, np.percentile(values, PERCENTILES), strict=True)
        row(label, "  ".join(f"{'max' if rank == 100 else f'p{rank}'} {value:{form}}" for rank, value in points))


def packet_offences(verdicts):
    return {kind: text for verdict in verdicts.values() for kind, text in verdict.packet_offences.items()}


def report_packet(results):
    runs = [verdicts["fast"].packet for verdicts in results.values()]
    print(f"\npacket: {len(runs)} scenarios")
    for kind in RUN_OFFENCES:
        listed(kind, [number for number, verdicts in results.items() if kind in packet_offences(verdicts)])
    share("stalled (status 3)", [each.status == "stalled" for each in runs])
    share("lost a frame", [each.frame_errors > 0 for each in runs])
    spread("CPU s", [each.cpu_s for each in runs], ".2f")


def report_fast(mode, verdicts):
    print(f"\n{mode}: {len(verdicts)} scenarios")
    for kind in RUN_OFFENCES + PAIR_OFFENCES:
        label = f"{kind} over {TOLERANCE:.0%}" if kind == "unwarned gap" else kind
        listed(label, [number for number, each in verdicts.items() if kind in each.offences])
    listed("apart, within the seeds' spread", [number for number, each in verdicts.items() if each.undecided])
    share("judged over several seeds", [each.seeds > 1 for each in verdicts.values()])
    share("warned", [each.fast.warned for each in verdicts.values()])
    share("ran straight through packets", [each.fast.through_packets for each in verdicts.values()])
    timed = [each for each in verdicts.values() if each.gap is not None]
    spread("gap, unwarned", [abs(each.gap) for each in timed if not each.fast.warned], ".1%")
    spread("gap, warned", [abs(each.gap) for each in timed if each.fast.warned], ".1%")
    ratios = {
        number: each.fast.cpu_s / each.packet.cpu_s
        for number, each in verdicts.items()
        if each.packet.cpu_s and each.fast.cpu_s
    }
    spread("cold CPU time over packet's", list(ratios.values()), ".2f")
    slow = sorted((number for number in ratios if ratios[number] > MAX_CPU_RATIO), key=ratios.get, reverse=True)
    listed(f"over {MAX_CPU_RATIO} times, worst first", slow)


def fuzz(numbers, scale, seeds):
    """Prints each offence as it is found, then the totals. Returns whether there was any."""
    results, offended = {}, False
    for number in numbers:
        with tempfile.TemporaryDirectory() as folder:
            verdicts = results[number] = compare(scenario(number, folder, scale), seeds, HANG_CPU_S * max(1, scale))
        found = {"packet": packet_offences(verdicts)} | {mode: each.offences for mode, each in verdicts.items()}
        for mode, offences in found.items():
            for kind, text in offences.items():
                offended = True
                print(f"{number} {mode}: {kind}: {text.strip().splitlines()[-1][:200]}", flush=True)
    report_packet(results)
    for mode in FAST_MODES:
        report_fast(mode, {number: verdicts[mode] for number, verdicts in results.items()})
    return offended


def show(number, folder, scale, seeds):
    case = scenario(number, folder, scale)
    print(f"{case.command}\n{case.command} --fidelity packet", flush=True)
    verdicts = compare(case, seeds, HANG_CPU_S * max(1, scale))
    runs = {"packet": (verdicts["fast"].packet, packet_offences(verdicts))}
    for mode, (run, offences) in (runs | {mode: (each.fast, each.offences) for mode, each in verdicts.items()}).items():
        figures = ", ".join(f"{name} {value:.6g}" for name, value in run.metrics.items())
        print(f"{mode}: {run.status} in {run.cpu_s:.2f} CPU s{', warned' if run.warned else ''}. {figures}")
        notes = [run.message] if run.status == "stalled" else []
        for note in notes + [f"{kind}: {text}" for kind, text in offences.items()]:
            print(textwrap.indent(note, "  "))


def show_keys(numbers):
    with tempfile.TemporaryDirectory() as folder:
        counts = count_keys(scenario(number, Path(folder, str(number))) for number in numbers)
    for key, count in counts.items():
        print(f"{count:6} {key}")
    print(f"{sum(map(bool, counts.values()))} of {len(counts)} keys and choices are used")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first scenario's number")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies message sizes and token counts")
    parser.add_argument("--seeds", type=int, default=SEEDS, help="the most that are run where loss is random")
    parser.add_argument("--show", nargs=2, metavar=("N", "FOLDER"), help="write one scenario's files, and run it")
    parser.add_argument("--keys", action="store_true", help="count the scenarios that use each key; compare nothing")
    arguments = parser.parse_args()
    if min(arguments.count, arguments.seeds, arguments.scale) <= 0:
        parser.error("--count, --seeds and --scale must be above 0")
    numbers = range(arguments.first, arguments.first + arguments.count)
    if arguments.show:
        show(int(arguments.show[0]), arguments.show[1], arguments.scale, arguments.seeds)
    elif arguments.keys:
        show_keys(numbers)
    elif fuzz(numbers, arguments.scale, arguments.seeds):
        sys.exit(1)


if __name__ == "__main__":
    main()
