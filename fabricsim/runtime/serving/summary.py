"""A serving run's figures, tables and warnings."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fabricsim.results.percentiles import summarise
from fabricsim.results.result import Columns
from fabricsim.runtime.serving.ledger import Ledger, Span
from fabricsim.runtime.serving.pool import ReplicaPool
from fabricsim.runtime.serving.requests import Outage, Request, RequestLoad
from fabricsim.runtime.serving.steady import no_steady_state, steady_state
from fabricsim.spec.serving import Serving, Targets
from fabricsim.spec.units import PS_PER_S

_COUNTS = ("prompt_tokens", "output_tokens", "calls", "prefill_tokens", "cached_tokens", "moved_tokens", "preemptions")


def target_times_s(table: Columns, target: str) -> np.ndarray:
    return table["itl_max_s" if target == "itl" else f"{target}_s"]


def missed_targets(table: Columns, targets: Targets) -> Columns:
    """For each target that is given, the requests that took longer."""
    given = {name.removesuffix("_ps"): time_ps for name, time_ps in targets if time_ps is not None}
    return {name: target_times_s(table, name) > time_ps / PS_PER_S for name, time_ps in given.items()}


def request_table(requests: Sequence[Request], workload: Serving) -> Columns:
    """Times that a request does not have, such as the TPOT of a single token, are NaN."""

    def seconds(name: str) -> np.ndarray:
        return np.array([getattr(request, name) for request in requests], dtype=np.float64) / PS_PER_S

    def counts(name: str) -> np.ndarray:
        return np.array([getattr(request, name) for request in requests])

    arrival_s, rejected, decoded = seconds("arrival_ps"), counts("rejected"), counts("decode_tokens")
    times_s = {
        "queue_s": seconds("queue_ps"),
        "ttft_s": seconds("first_token_ps") - arrival_s,
        "tpot_s": seconds("decode_ps") / np.where(decoded, decoded, np.nan),
        "latency_s": seconds("finish_ps") - arrival_s,
        "itl_max_s": seconds("longest_gap_ps"),
    }
    failed = np.array([request.failed is not None for request in requests])
    met = ~(rejected | failed)
    for missed in missed_targets(times_s, workload.targets).values():
        met &= ~missed
    return {
        "request": counts("index"),
        "status": np.select([failed, rejected], ["failed", "rejected"], "completed").astype(object),
        "replica": counts("replica"),
        "arrival_s": arrival_s,
        **{name: np.where(rejected | failed, np.nan, values) for name, values in times_s.items()},
        "met_targets": met,
        **{name: counts(name) for name in (*_COUNTS, "retries")},
        "cause": np.array([request.failed.cause if request.failed else "" for request in requests], dtype=object),
    }


def outage_rows(outages: Sequence[Outage]) -> list[dict[str, Any]]:
    return [
        {
            "replica": each.replica,
            "start_s": each.start_ps / PS_PER_S,
            "end_s": None if each.end_ps is None else each.end_ps / PS_PER_S,
            "kind": each.kind,
            "cause": each.cause,
            "spares": each.spares,
            "failed": sorted(each.failed),
            "retried": sorted(each.retried),
        }
        for each in outages
    ]


def outage_warning(outages: Sequence[Outage], figures: dict[str, Any], restarts: bool) -> str:
    first, times = outages[0], "once" if len(outages) == 1 else f"{len(outages):,} times"
    return (
        f"replicas stopped {times}, first {first.replica} at {first.start_ps / PS_PER_S:.6g} s ({first.cause}); "
        f"{figures['failed']:,} requests failed and {figures['retried']:,} were retried"
        + ("" if restarts else "; with no `restart`, a replica is never back")
    )


def partial_warning(finished: int, requests: int, time_ps: int) -> str:
    return (
        f"partial: interrupted at {time_ps / PS_PER_S:.3g} s, with {finished:,} of {requests:,} requests finished; "
        "those under way are left out, so rates are too low and latencies favour short requests"
    )


def serving_section(table: Columns, workload: Serving, ledger: Ledger, time_s: float, gpus: int) -> dict[str, Any]:
    completed = table["status"] == "completed"
    timed = {name: table[name][workload.requests.warmup :] for name in ("ttft_s", "tpot_s", "latency_s", "queue_s")}
    latencies = {name: summarise(values[~np.isnan(values)]) for name, values in timed.items()}
    totals = {name: int(table[name][completed].sum()) for name in _COUNTS}
    per_s, tpot_s, met = 1 / time_s if time_s else 0.0, latencies["tpot_s"]["mean"], table["met_targets"]
    good_tokens, imbalance = int(table["output_tokens"][met].sum()), ledger.imbalance.summary()
    return {
        "completed": int(completed.sum()),
        "rejected": int((table["status"] == "rejected").sum()),
        "failed": int((table["status"] == "failed").sum()),
        "retried": int(np.count_nonzero(table["retries"])),
        **totals,
        "requests_per_s": int(completed.sum()) * per_s,
        "output_tokens_per_s": totals["output_tokens"] * per_s,
        "output_tokens_per_s_per_gpu": totals["output_tokens"] * per_s / gpus,
        "output_tokens_per_s_per_user": 1 / tpot_s if tpot_s else 0.0,
        **latencies,
        "itl_s": ledger.gaps.lengths_ps.summary(PS_PER_S),
        "expert_imbalance": {name: imbalance[name] or 1.0 for name in ("mean", "p99")},
        "goodput": {
            "share": float(met.mean()),
            "requests_per_s": int(met.sum()) * per_s,
            "output_tokens_per_s": good_tokens * per_s,
            "output_tokens_per_s_per_gpu": good_tokens * per_s / gpus,
        },
        "steps": ledger.steps,
        "tokens_per_verify_step": 1 + ledger.accepted / ledger.verified if ledger.verified else 1.0,
    }


def memory_section(pool: ReplicaPool) -> dict[str, Any]:
    """Of the decoding pool's fullest GPU."""
    footprint = pool.footprint
    return {f"{name.replace(' ', '_')}_bytes": size for name, size in footprint.parts_bytes.items()} | {
        "cache_bytes": round(footprint.blocks * footprint.block_bytes),
        "peak_cache_share": 1 - min(replica.least_free for replica in pool.all_replicas) / footprint.blocks,
    }


def steady_section(table: Columns, load: RequestLoad, workload: Serving, gpus: int, is_cut: bool) -> dict[str, Any]:
    if is_cut:
        return {"overloaded": False, "steady": no_steady_state("the run was interrupted")}
    steady, overloaded = steady_state(table, load, workload.requests, gpus)
    return {"overloaded": overloaded, "steady": steady}


def overload_warning(table: Columns, figures: dict[str, Any]) -> str:
    steady = figures["steady"]
    offered_per_s = steady["offered_requests_per_s"] or (len(table["request"]) - 1) / np.ptp(table["arrival_s"])
    served_per_s = steady["requests_per_s"] or figures["requests_per_s"]
    return (
        f"the load is beyond capacity: {offered_per_s:.3g} requests arrive a second and {served_per_s:.3g} are served, "
        "so the backlog and latency grow as long as the run lasts"
    )


def breakdown_s(ledger: Ledger, time_ps: int, occupied_ps: int, gpus: int) -> dict[str, float]:
    """Of the mean GPU. It waits for slower ranks and other stages, and idles while its replica has nothing to do."""
    parts_ps = dict(ledger.parts_ps)
    parts_ps["waiting"] = max(0.0, occupied_ps - sum(parts_ps.values()))
    parts_ps["idle"] = time_ps * gpus - occupied_ps
    return {
        part: parts_ps[part] / gpus / PS_PER_S for part in ("compute", "library", "wire", "waiting", "host", "idle")
    }


def size_table(ledger: Ledger) -> Columns:
    """How many operations there were of up to each power of two in size."""
    counts, totals = Counter[tuple[str, str, int, int]](), Counter[tuple[str, str, int, int]]()
    for (name, ranks, size_bytes, traffic_class), count in ledger.operations.items():
        row = (traffic_class, name, ranks, 1 << (size_bytes - 1).bit_length())
        counts[row] += count
        totals[row] += count * size_bytes
    rows = sorted(row for row in counts if counts[row])
    columns = {"class": object, "op": object, "ranks": np.int64, "up_to_bytes": np.int64}
    return {
        name: np.array([row[at] for row in rows], dtype=kind) for at, (name, kind) in enumerate(columns.items())
    } | {
        "count": np.array([counts[row] for row in rows], dtype=np.int64),
        "mean_bytes": np.array([totals[row] / counts[row] for row in rows]),
    }


def _title(span: Span) -> str:
    return f"{span.kind} x {span.steps}" if span.steps > 1 else span.kind


def timeline_table(ledger: Ledger) -> Columns:
    def column(name: str, kind: type = np.int64) -> np.ndarray:
        return np.array([getattr(span, name) for span in ledger.timeline], dtype=kind)

    return {
        **{name: column(name, object) for name in ("stream", "kind")},
        "name": np.array([_title(span) for span in ledger.timeline], dtype=object),
        **{name: column(name) for name in ("steps", "sequences", "prefill_tokens", "kernels")},
        **{
            f"{name}_s": column(f"{name}_ps", float) / PS_PER_S
            for name in ("compute", "experts", "host", "start", "end")
        },
    }
