"""The fast fidelity against the packet fidelity: python benchmarks/fast_fidelity.py [PART]...

The parts are alone, endpoints, overlap, loss, step and cold. With none it runs them all, which takes a few minutes.
"""

import itertools
import os
import sys
import tempfile
import time

import numpy as np
import simpy
from measure import fabricsim

import fabricsim as fs
from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.fast.network import FastNetwork
from fabricsim.network.interface import Usage, arrive_together
from fabricsim.network.packet_network import PacketNetwork
from fabricsim.packet.hardware import Hardware
from fabricsim.program.program import Block, Collective, Part, Program
from fabricsim.program.runner import Runner
from fabricsim.spec.scenario import load_library, load_system

STUDY = ["roce-256", "sue-256", "ualink-256", "nvlink-256"]
MB, US = 10**6, 10**6
LIBRARY = load_library("custom", load_system(STUDY[0]))


def on(ranks, name, size_bytes, algorithm="auto", **more):
    return Operation(name, tuple(range(ranks)), size_bytes, algorithm, **more)


def experts(ranks, name, tokens, skew, seed):
    return on(ranks, name, 7392 if name == "dispatch" else 14336, routing=ExpertRouting(tokens, 8, 256, skew, seed))


def open_network(env, topology, fidelity, settings):
    """`fast` keeps to its tables here, however short the run."""
    hardware = Hardware(load_system(topology, settings))
    if fidelity == "packet":
        return PacketNetwork(env, hardware, LIBRARY, 0)
    return FastNetwork(env, FaultSchedule(hardware, LIBRARY), 0)


def ends_ps(topology, fidelity, starts):
    """Of operations that each start at their own time."""
    env = simpy.Environment()
    network = open_network(env, topology, fidelity, {})

    def run(start_ps, operation):
        yield env.timeout(start_ps)
        yield arrive_together(env, network.open(operation, Usage()), len(operation.gpus))
        return env.now

    processes = [env.process(run(*start)) for start in starts]
    env.run()
    return np.array([process.value for process in processes])


def periods_ps(topology, fidelity, operation, runs, settings):
    """Each member starts a run as soon as it has finished the one before."""
    env, ranks = simpy.Environment(), operation.gpus
    block = Block([Collective(operations=(operation,), groups=(ranks,), usage=Usage(silence_ps=0))], runs)
    program = Program(len(ranks), [Part(ranks, [block])], np.zeros(1, int))
    run = Runner(env, open_network(env, topology, fidelity, settings)).run_alone(program)
    return np.diff([row.finish_ps for row in run.schedule.collective_rows()], prepend=0)


def compare(cases):
    """The error in when the last operation ends, and in brackets the worst of any one of them."""
    print(f"{'':34}" + "".join(f"{name:>18}" for name in STUDY))
    for label, starts in cases.items():
        cells = []
        for topology in STUDY:
            fast, packet = (ends_ps(topology, fidelity, starts) for fidelity in ("fast", "packet"))
            worst = f" ({max(fast / packet - 1, key=abs):+.0%})" if len(starts) > 1 else ""
            cells.append(f"{fast.max() / packet.max() - 1:+.1%}{worst}")
        print(f"{label:34}" + "".join(f"{cell:>18}" for cell in cells), flush=True)


def alone():
    operations = {
        "all-reduce, 8, 300 MB": on(8, "all_reduce", 300 * MB),
        "all-reduce, 72, 50 MB": on(72, "all_reduce", 50 * MB),
        "ring, 256, 25 MB": on(256, "all_reduce", 25 * MB, "ring"),
        "tree, 72, 50 MB": on(72, "all_reduce", 50 * MB, "tree"),
        "two-shot, 72, 30 MB": on(72, "all_reduce", 30 * MB, "two-shot"),
        "all-gather, 72, 70 MB": on(72, "all_gather", 70 * MB),
        "broadcast, 72, 70 MB": on(72, "broadcast", 70 * MB),
        "all-to-all, 256, 3 MB": on(256, "all_to_all", 3 * MB),
        "dispatch, 256, 128 tokens, skew 0": experts(256, "dispatch", 128, 0, 1),
        "dispatch, 256, 32 tokens, skew 0.5": experts(256, "dispatch", 32, 0.5, 2),
        "combine, 256, 50 tokens, skew 1": experts(256, "combine", 50, 1, 3),
        "dispatch, 72, 2000 tokens, skew 0.5": experts(72, "dispatch", 2000, 0.5, 4),
    }
    compare({label: [(0, operation)] for label, operation in operations.items()})


def endpoints():
    """Each limit where it binds. Experts' times are interpolated, as in serving. ? marks a warning."""
    limits = {
        "the preset": {},
        "256 KiB outstanding": {"endpoint.outstanding": "256 KiB"},
        "a 4 us switch, 1 MiB": {"switch.latency": "4 us", "endpoint.outstanding": "1 MiB"},
        "20 ns a packet": {"endpoint.packet_time": "20 ns"},
        "a wait of 200 ns": {"endpoint.pack_wait": "200 ns"},
        "draining 200 GB/s": {"endpoint.drain_rate": "200 GB/s"},
        "adding 100 GB/s": {"switch.reduction_rate": "100 GB/s"},
    }
    rows = np.rint(64 * 8 * np.random.default_rng(0).lognormal(-0.125, 0.5, 32)).astype(int)
    routing = ExpertRouting(64, 8, 256, rank_tokens=(64,) * 32, rank_rows=tuple(rows.tolist()))
    cases = {
        "pulled all-reduce": ("vllm", on(8, "all_reduce", 12 * MB, "two-shot")),
        "in-switch": ("nccl", on(16, "all_reduce", 40 * MB, "in-switch")),
        "dispatch": ("custom", on(32, "dispatch", 7392, routing=routing)),
        "pulled combine": ("custom", on(32, "combine", 14336, routing=routing)),
        "DeepEP dispatch": ("deepep", on(32, "dispatch", 7392, routing=routing)),
        "DeepEP combine": ("deepep", on(32, "combine", 14336, routing=routing)),
    }
    print(f"{'':36}" + "".join(f"{name:>18}" for name in cases))
    for topology, (label, changes) in itertools.product(("sue-256", "ualink-256"), limits.items()):
        system = load_system(topology, {"gpus": 32} | {f"fabric.{key}": value for key, value in changes.items()})
        hardware, cells = Hardware(system), []
        for name, operation in cases.values():
            times_ps, library = [], load_library(name, system)
            for fast in (True, False):
                env = simpy.Environment()
                network = (
                    FastNetwork(env, FaultSchedule(hardware, library), 0)
                    if fast
                    else PacketNetwork(env, hardware, library, 0)
                )
                env.run(arrive_together(env, network.open(operation, Usage(exact=False)), len(operation.gpus)))
                times_ps.append(env.now)
                if fast:
                    network.finish(env.now, env.now)
                    mark = "?" if network.is_uncertain else " "
            cells.append(f"{times_ps[1] / US:.0f} us {times_ps[0] / times_ps[1] - 1:+.1%}{mark}")
        print(f"{topology:12}{label:24}" + "".join(f"{cell:>18}" for cell in cells), flush=True)


def overlap():
    ring, exchange = on(64, "all_reduce", 32 * MB, "ring"), on(64, "all_to_all", 16 * MB)
    moves, two_shot = on(64, "send_recv", 16 * MB, traffic_class="kv"), on(64, "all_reduce", 8 * MB, "two-shot")
    compare(
        {
            "two rings": [(0, ring), (20 * US, ring)],
            "two all-to-alls": [(0, exchange), (5 * US, exchange)],
            "all-to-all and ring": [(0, exchange), (0, ring)],
            "all-to-all and two-shot": [(0, exchange), (0, two_shot)],
            "KV moves and ring": [(0, moves), (0, ring)],
            "KV moves and all-to-all": [(0, moves), (5 * US, exchange)],
            "dispatch and combine": [
                (0, experts(64, "dispatch", 128, 0.5, 1)),
                (0, experts(64, "combine", 128, 0.5, 2)),
            ],
            "two senders, one receiver": [(0, Operation("send_recv", (src, 0), 8 * MB)) for src in (1, 40)],
        }
    )


def loss(runs=1000):
    print(f"mean +- its standard error, and p99, of {runs} all-reduces on 8 GPUs, in us: fast | packet")
    for topology, frame_loss in zip(STUDY, (1e-4, 1e-4, 1e-5, 1e-5), strict=True):
        for algorithm, size_bytes in (("one-shot", 2**16), ("two-shot", 2**19), ("ring", 2**19)):
            operation, cells = on(8, "all_reduce", size_bytes, algorithm), []
            settings = {"gpus": 8, "fabric.link.frame_loss": frame_loss}
            for fidelity in ("fast", "packet"):
                times = periods_ps(topology, fidelity, operation, runs, settings) / US
                cells.append(f"{times.mean():9.3f} +- {times.std() / runs**0.5:7.3f} {np.quantile(times, 0.99):10.3f}")
            print(f"{topology:11} {frame_loss:.0e} {algorithm:9}", " | ".join(cells), flush=True)


def step():
    """In one process, so that start-up is in neither figure. RoCE has the quickest packet runs, so the least gain."""
    seconds = {}
    for label, fidelity in (("cold", "fast"), ("warm", "fast"), ("packet", "packet")):
        start_s = time.process_time()
        result = fs.run("roce-256", "deepseek-v3-decode", fidelity=fidelity)
        seconds[label] = time.process_time() - start_s
        print(f"deepseek-v3-decode on roce-256, {label}: {seconds[label]:.2f} CPU s for {result.time_s * 1e3:.3f} ms")
    print(f"packet / warm: {seconds['packet'] / seconds['warm']:.0f}x")


def cold():
    sizes = ",".join(f"{2**power}KiB" for power in range(21))
    commands = {"compare on three fabrics": ["compare", "deepseek-v3-decode", "roce-256", "sue-256", "nvlink-256"]}
    for topology in ("gb200-nvl72", "roce-256"):
        for op in ("all_reduce", "all_to_all", "broadcast"):
            commands[f"{op} sweep, {topology}"] = [
                "collective",
                topology,
                "--op",
                op,
                "--ranks",
                "72",
                "--sizes",
                sizes,
            ]
    for label, command in commands.items():
        with tempfile.TemporaryDirectory() as empty:
            run = fabricsim(*command, "--json", FABRICSIM_FAST_CACHE=empty)
        print(f"{label}: {run.cpu_s:.1f} CPU s, {run.peak_mib:.0f} MiB", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (alone, endpoints, overlap, loss, step, cold)}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FABRICSIM_FAST_CACHE"] = folder
        for name in sys.argv[1:] or parts:
            parts[name]()
