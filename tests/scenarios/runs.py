"""One run in a process of its own: it starts from the same state as any other, and can be stopped anywhere."""

import functools
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from unittest.mock import patch

from fabricsim.runtime.simulate import simulate
from fabricsim.spec.errors import InputError, SimulationError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_scenario
from scenarios.case import Case

MODES = {"packet": {"fidelity": "packet"}, "fast": {"fidelity": "fast"}}
MODES["tables_only"] = {"fidelity": "fast", "tables_only": True}
FAST_MODES = [mode for mode in MODES if mode != "packet"]

HANG_CPU_S = 60.0
# A process that waits for ever uses no CPU time, so the clock limits it too.
_WALL_PER_CPU = 10


@dataclass(frozen=True)
class Run:
    # "ok", "stalled" (a SimulationError), "invalid" (an InputError), "traceback" or "hang".
    status: str
    message: str = ""
    cpu_s: float = 0.0
    # `time_s`, and for serving the means of `ttft_s` and `tpot_s`.
    metrics: dict = field(default_factory=dict)
    breakdown_s: dict = field(default_factory=dict)
    lost_bytes: int = 0
    frame_errors: int = 0
    warned: bool = False
    through_packets: bool = False
    # Of a packet run: (network, plane, from, to) of links that carried bytes, and when a replay's collectives ran.
    used_links: list = field(default_factory=list)
    collectives_s: list = field(default_factory=list)


def run(case, mode, cache=None, hang_cpu_s=HANG_CPU_S):
    """With no `cache` folder, the fast fidelity starts cold."""
    _warm_up()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as cold, receiver:
        arguments = (sender, case, mode, str(cache or cold), hang_cpu_s)
        process = multiprocessing.get_context("fork").Process(target=_child, args=arguments)
        process.start()
        sender.close()
        try:
            if receiver.poll(_WALL_PER_CPU * hang_cpu_s):
                return receiver.recv()
        except EOFError:
            process.join()
            if process.exitcode != -signal.SIGPROF:
                return Run("traceback", f"the process died with status {process.exitcode}")
        finally:
            process.kill()
            process.join()
    return Run("hang", f"not done after {hang_cpu_s:g} CPU s", hang_cpu_s)


def _child(sender, case, mode, cache, hang_cpu_s):
    os.environ["FABRICSIM_FAST_CACHE"] = cache
    # A collection would otherwise copy every page of the parent, on this run's time.
    gc.freeze()
    # Unhandled, this signal ends the process even inside the compiled core.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, hang_cpu_s)
    start_s = time.process_time()
    try:
        scenario = load_scenario(case.topology, case.workload)
        start_s = time.process_time()
        result = simulate(scenario, RunOptions(seed=case.seed, **MODES[mode]))
        sender.send(_summary(result, time.process_time() - start_s))
    except SimulationError as error:
        sender.send(Run("stalled", str(error), time.process_time() - start_s))
    except InputError as error:
        sender.send(Run("invalid", str(error)))
    except Exception:
        sender.send(Run("traceback", traceback.format_exc()))


def _summary(result, cpu_s):
    metrics = {"time_s": result.time_s}
    if serving := result.sections.get("serving"):
        metrics |= {name: serving[name]["mean"] or 0.0 for name in ("ttft_s", "tpot_s")}
    links, collectives = result.tables.get("links", {}), result.tables.get("collectives")
    through_packets, used_links = "peak_queue_bytes" in links, []
    if through_packets:
        used = links["wire_bytes"] > 0
        used_links = _rows(*(links[name][used] for name in ("network", "plane", "from", "to")))
    return Run(
        "ok",
        cpu_s=cpu_s,
        metrics=metrics,
        breakdown_s=result.breakdown_s,
        lost_bytes=result.network.payload_bytes - result.network.delivered_bytes,
        frame_errors=result.network.frame_errors,
        warned=any("10% off" in each for each in result.warnings),
        through_packets=through_packets,
        used_links=used_links,
        collectives_s=_rows(collectives["first_arrival_s"], collectives["finish_s"]) if collectives else [],
    )


def _rows(*columns):
    return list(zip(*(column.tolist() for column in columns), strict=True))


@functools.cache
def _warm_up():
    """Load the compiled core, the calibrations and all that is imported on first use, so that no run pays for them."""
    model = {"layers": 1, "hidden": 128, "heads": 2, "kv_heads": 2, "head_size": 64, "vocabulary": 100}
    model["experts"] = {"count": 4, "top_k": 2, "width": 64}
    serving = {"kind": "serving", "model": "model.yaml", "parallel": {"tp": 2, "ep": 4}, "skew": 1}
    serving |= {"requests": {"count": 2, "prompt_tokens": 4, "output_tokens": 2}, "stragglers": {"jitter": 0.1}}
    serving["strategy"] = {"kind": "speculative", "inner": {"kind": "best-of-n", "n": 1}}
    ops = [{"kind": "collective", "op": "all_reduce", "bytes": 5000, "stream": each, "tag": each} for each in (0, 1)]
    files = {
        "topology.yaml": {
            "gpus": 4,
            "fabric": {"link": {"rate": "50 Gb/s", "frame_loss": 1e-3}},
            "faults": [{"kind": "slow", "at": "1 us", "node": "gpu0", "rate": "30 Gb/s"}],
        },
        "model.yaml": model,
        "workload.yaml": serving,
        "run.trace.json": {"format": 1, "ranks": 4, "programs": [{"ranks": "0-3", "blocks": [{"ops": ops}]}]},
    }
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, FABRICSIM_FAST_CACHE=folder):
        case = Case.write(folder, files, seed=0)
        scenarios = [load_scenario(case.topology, case.workload.with_name("run.trace.json"))]
        scenarios += [load_scenario(*case[:2], {"accelerator": name}) for name in ("h100-sxm", "h200-sxm")]
        for scenario in scenarios:
            for options in MODES.values():
                with suppress(SimulationError):
                    simulate(scenario, RunOptions(**options))
