"""Results of `vllm bench serve` as serving measurements, each repeated with its own requests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fabricsim.files.bench_results import BenchResult, is_bench_result
from fabricsim.files.columns import Account, some
from fabricsim.files.csv_files import CsvFile
from fabricsim.files.json_files import json_objects
from fabricsim.files.text import read_text
from fabricsim.interruption import interrupted
from fabricsim.results.serving_score import ServingScore
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.errors import InputError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.resolve import Source
from fabricsim.spec.scenario import Overrides, load_scenario
from fabricsim.study.measured.tables import MAX_FILE_BYTES
from fabricsim.study.serving_rows import Row, rows_of
from fabricsim.study.serving_score import describe

# A serving table's column for each of its keys.
_KEYS = {"model_id": "model", "backend": "framework", "output_throughput": "tok_s"}
for _name in ("ttft", "tpot"):
    _KEYS |= {f"mean_{_name}_ms": f"{_name}_ms", f"median_{_name}_ms": f"{_name}_p50_ms"}
    _KEYS[f"p99_{_name}_ms"] = f"{_name}_p99_ms"
# What the benchmark does not know of the server, and its --metadata may add under a table's titles.
_METADATA = ("system", "model", "precision", "framework", "version", "workers", "tp", "pp", "attention_dp", "ep")


@dataclass(frozen=True)
class Benchmark:
    place: str
    row: Row
    requests: dict[str, Any]


def _requests(path: Path, result: BenchResult, is_alone: bool) -> dict[str, Any]:
    """A closed loop stays one, since its times followed from the server's."""
    count, prompt, output = result.means
    lengths = {"count": count, "prompt_tokens": prompt, "output_tokens": output}
    requests: dict[str, Any] = {"file": str(path.resolve())} if result.input_lens and is_alone else lengths
    if result.max_concurrency and not result.pace:
        return requests | {"concurrency": result.max_concurrency}
    if result.pace and "file" not in requests:
        return requests | {"rate": f"{result.pace[0]}/s", "burstiness": result.pace[1]}
    return requests


def read_benchmarks(path: Path, text: str, system: str | None, account: Account) -> Iterator[Benchmark]:
    records = list(json_objects(path, text, "give the file as the benchmark saved it"))
    for line, record in records:
        place = f"{path.name}:{line}"
        if not is_bench_result(record):
            raise InputError(f"{path}:{line}: not a result of `vllm bench serve`; remove it")
        result, keys = BenchResult.of(f"{path}:{line}", record), _KEYS | {name: name for name in _METADATA}
        used = {column: key for key, column in keys.items() if record.get(key) is not None}
        _, prompt, output = result.means
        cells = {column: record[key] for column, key in used.items()} | ({"system": system} if system else {})
        cells |= {"isl": prompt, "osl": output, "concurrency": result.max_concurrency or 1}
        table = CsvFile(str(path), ",", used, {column: [str(cell)] for column, cell in cells.items()}, [line])
        (row,) = rows_of(table, path)
        if not (tpot_ms := row.numbers.get("tpot_ms") or row.numbers.get("tpot_p50_ms")):
            raise InputError(f"{path}:{line}: no key 'mean_tpot_ms'; run it with --percentile-metrics ttft,tpot")
        system_fix = "give --topology, such as hgx-h100, and if it ran on N GPUs, --set parallel.tp=N"
        for column, fix in (("system", system_fix), ("model", "add the key model_id")):
            if not row.texts[column]:
                what = f"this result of `vllm bench serve`, with a TPOT of {tpot_ms:.4g} ms,"
                raise InputError(f"{path}:{line}: {what} does not name its {column}; {fix}")
        if not result.max_concurrency:
            del row.numbers["concurrency"]
        requests = _requests(path, result, len(records) == 1)
        if "file" not in requests:
            fix = "--save-detailed, with one result to a file, gives each its own"
            account.warnings.append(f"{place}: all requests run with the mean lengths; {fix}")
        if result.max_concurrency and result.pace and not ("file" in requests and result.start_times):
            account.warnings.append(f"{place}: its request_rate is repeated, and its max_concurrency is not")
        if not row.framework:
            account.warnings.append(
                f"{place}: its backend names no engine, so it runs as {row.engine}; --set engine=NAME"
            )
        rest = [key for key in record if key not in (*used.values(), *BenchResult.model_fields)]
        account.notes.append(
            f"{place}: read {', '.join(used.values())} and its requests; not used: {some(rest) or 'none'}"
        )
        yield Benchmark(place, row, requests)


def score_benchmarks(
    paths: Sequence[Path], topology: Source | None, overrides: Overrides | None, options: RunOptions
) -> ServingScore:
    account, rows = Account(), list[dict[str, Any]]()
    system = None if topology is None else str(topology) if isinstance(topology, str | Path) else "topology"
    found = [each for path in paths for each in read_benchmarks(path, read_text(path, MAX_FILE_BYTES), system, account)]
    score = ServingScore(", ".join(path.name for path in paths), rows, account.warnings, read_as=account.notes)
    for each in found:
        row = each.row
        # A table's row stands for a closed loop, whose requests are replaced here.
        named, workload = replace(row, numbers=row.numbers | {"concurrency": 1}).scenario()
        scenario = load_scenario(topology or named, workload | {"requests": each.requests}, overrides)
        try:
            result = simulate(scenario, options)
        except KeyboardInterrupt:
            raise interrupted(score, len(rows), len(found), "results") if rows else KeyboardInterrupt from None
        if "tp" not in row.numbers and not any(key.startswith("parallel") for key in overrides or {}):
            account.warnings.append(f"{each.place}: does not say on how many GPUs it ran, so 1; --set parallel.tp=N")
        rows.append(describe(row, result))
        # Every request was run, so none stands for others.
        for name in ("ttft", "tpot"):
            if np.isfinite(times_s := result.tables["requests"][f"{name}_s"]).any():
                values = np.nanmean(times_s), *np.nanpercentile(times_s, [50, 99])
                keys = (f"predicted_{name}{at}_s" for at in ("", "_p50", "_p99"))
                rows[-1] |= zip(keys, map(float, values), strict=True)
    return score
