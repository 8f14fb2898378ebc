"""The packet core's speed and memory.

python benchmarks/packet_speed.py [throughput] [scale] [cores] [demo]
"""

import statistics
import sys
import tempfile

from measure import LEAF_SPINE, fabricsim

LARGE = {"gpus": 1024, "fabric.layout.gpus_per_leaf": 32, "fabric.layout.spines": 32}


def start_up_s() -> float:
    return min(fabricsim("run", LEAF_SPINE, "pair", "--json").cpu_s for _ in range(3))


def all_to_all_hops(radix: int) -> int:
    """16 packets a pair, over 2 links inside a leaf and 4 between leaves."""
    gpus = radix**2
    return 16 * gpus * (2 * (radix - 1) + 4 * (gpus - radix))


def throughput() -> None:
    # A random other GPU is on another leaf 240 times in 255.
    hops = 256 * 4096 * (2 * 15 + 4 * 240) / 255
    idle_s = start_up_s()
    for name, settings in {
        "credits": {},
        "credits, link retry, go-back-N": {
            "fabric.link_retry": True,
            "fabric.transport": "go-back-n",
            "fabric.routing": "ecmp",
        },
    }.items():
        cpu_s = min(fabricsim("run", LEAF_SPINE, "permutation", "--json", settings=settings).cpu_s for _ in range(3))
        print(f"16 MiB permutation, {name}: {hops / (cpu_s - idle_s) / 1e6:.1f} M data packet-hops per CPU second")


def scale() -> None:
    idle_s = start_up_s()
    small = min((fabricsim("run", LEAF_SPINE, "all-to-all", "--json") for _ in range(3)), key=lambda run: run.cpu_s)
    large = fabricsim("run", LEAF_SPINE, "all-to-all", "--json", settings=LARGE)
    for radix, run in ((16, small), (32, large)):
        hop_ns = (run.cpu_s - idle_s) / all_to_all_hops(radix) * 1e9
        print(
            f"64 KiB all-to-all, {radix**2} GPUs: {run.cpu_s:.1f} CPU s, {run.peak_mib:.0f} MiB, {hop_ns:.0f} ns a hop"
        )
    planes = fabricsim("run", "sue-1024", "all-to-all", "--json", "--jobs=2")
    print(f"64 KiB all-to-all, sue-1024, on two threads: {planes.cpu_s:.1f} CPU s, {planes.peak_mib:.0f} MiB")


def cores() -> None:
    """Wall time with an empty cache, which needs two idle cores."""
    idle_s = start_up_s()
    fabrics = ["roce-256", "sue-256", "nvlink-256"]
    for name, repeats, command in (
        ("64 KiB all-to-all on sue-256", 7, ["run", "sue-256", "all-to-all"]),
        ("512 KiB all-to-all on sue-256", 3, ["run", "sue-256", "all-to-all", "--set=size=512KiB"]),
        ("deepseek-v3-chat on sue-256", 1, ["run", "sue-256", "deepseek-v3-chat"]),
        ("deepseek-v3-chat on three fabrics", 1, ["compare", "deepseek-v3-chat", *fabrics]),
    ):
        pairs = []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as folder:
                one, two = (
                    fabricsim(*command, "--json", f"--jobs={jobs}", FABRICSIM_FAST_CACHE=f"{folder}/{jobs}")
                    for jobs in (1, 2)
                )
            if one.output != two.output:
                raise SystemExit(f"{name}: the results on one core and on two differ")
            pairs.append((one.wall_s, two.wall_s, one.wall_s / two.wall_s))
        one_s, two_s, ratio = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name}: {one_s:.2f} s on one core, {two_s:.2f} s on two, {ratio:.2f}x", end="")
        print(f"; {(one_s - idle_s) / (two_s - idle_s):.2f}x without {idle_s:.2f} s of start-up", flush=True)


def demo() -> None:
    start_up_s()
    for workload in ("deepseek-v3-chat", "deepseek-v3-decode", "deepseek-v3-decode-unfused"):
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("cold", "warm"):
                command = ["compare", workload, "roce-256", "sue-256", "nvlink-256", "--out", f"{folder}/out"]
                run = fabricsim(*command, FABRICSIM_FAST_CACHE=folder)
                print(f"{workload} on three fabrics, {cache} cache: {run.cpu_s:.1f} CPU s, {run.peak_mib:.0f} MiB")


if __name__ == "__main__":
    parts = {"throughput": throughput, "scale": scale, "cores": cores, "demo": demo}
    if set(sys.argv[1:]) - parts.keys():
        raise SystemExit(__doc__)
    for part in sys.argv[1:] or parts:
        parts[part]()
