"""Time and peak memory of `fabricsim import` on a large profiler trace, which is made up and then deleted.

`eager` has the mix of events that the profiler writes; `graph` is nothing but kernels, the hardest case per byte.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measure import fabricsim

KERNEL = {
    "device": 0,
    "context": 1,
    "stream": 7,
    "registers per thread": 168,
    "grid": [132, 1, 1],
    "block": [384, 1, 1],
}
ALL_REDUCE = {"Collective name": "allreduce", "In msg nelems": 524288, "dtype": "BFloat16", "Group size": 8}
ALL_REDUCE |= {"Process Group Name": "0", "Process Group Ranks": str(list(range(8)))}
SHAPES = {"Input type": ["c10::BFloat16"] * 2, "Input Dims": [[64, 8192], [8192, 8192]], "Concrete Inputs": ["", ""]}


def events_of(number: int, eager: bool) -> list[dict[str, object]]:
    """One kernel, with what launches it. Every tenth is an all-reduce."""

    def event(category: str, name: str, offset_us: float, time_us: float, args: object) -> dict[str, object]:
        start_us = 1365627868067.39 + number * 30 + offset_us
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "pid": 0,
            "tid": 7,
            "ts": start_us,
            "dur": time_us,
            "args": args,
        }

    ids, facts = {"External id": number, "correlation": number}, {} if number % 10 else ALL_REDUCE
    name = (
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL" if facts else f"nvjet_tst_128x{number % 10 * 16}_64x6_2x1_v_bz_TNN"
    )
    kernel = event("kernel", name, 9, 12.345, KERNEL | ids | facts)
    if not eager:
        return [kernel]
    op = event("cpu_op", "record_param_comms" if facts else "aten::mm", 0, 8.5, SHAPES | ids | facts)
    flow = {"ph": "f", "id": number, "pid": 0, "tid": 7, "ts": kernel["ts"], "cat": "ac2g", "name": "ac2g"}
    return [op, event("cuda_runtime", "cudaLaunchKernel", 2, 4.25, ids), kernel, flow]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--mode", choices=["eager", "graph"], default="eager")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, kernels = Path(folder, "profile.json"), 0
        with path.open("wb") as file:
            file.write(b'{"distributedInfo": {"rank": 0, "world_size": 8}, "traceEvents": [\n')
            while file.tell() < arguments.gigabytes * 1e9:
                file.write(json.dumps(events_of(kernels, arguments.mode == "eager"))[1:-1].encode() + b",\n")
                kernels += 1
            file.write(b"{}]}")
        run = fabricsim("import", str(path), "-o", str(Path(folder, "out.json")))
        print(f"{run.output}{path.stat().st_size / 1e9:.2f} GB, {kernels:,} kernels: {run.cpu_s:.1f} CPU s")
        print(f"{run.wall_s:.1f} s in all, peak memory {run.peak_mib:.0f} MiB")


if __name__ == "__main__":
    main()
