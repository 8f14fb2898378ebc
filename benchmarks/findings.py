"""Rewrites the tables of docs/findings.md and, where Chromium and playwright are installed, its picture.

python benchmarks/findings.py [SECTION...]
"""

import os
import re
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import plotly.graph_objects as go

import fabricsim as fs
from fabricsim.report.style import fabric_colours, new_figure
from fabricsim.report.units import unit_of
from fabricsim.results.metrics import measure

PAGE = Path(__file__).resolve().parents[1] / "docs" / "findings.md"
TPOT, WITHIN = "serving.tpot_s.mean", 0.05
FABRICS = {
    "hgx-h100": "8-GPU servers",
    "roce-256": "RoCE",
    "sue-256": "Scale-Up Ethernet",
    "ualink-256": "UALink",
    "nvlink-256": "NVLink",
}

Settings = dict[str, Any]
Rows = list[list[str]]


class Case(NamedTuple):
    name: str
    workload: str
    settings: Settings
    metric: str = TPOT


def users(concurrency: int, rounds: int = 2) -> Settings:
    return {"requests.concurrency": concurrency, "requests.count": rounds * concurrency}


DENSE = Case("Llama 70B, TP8, 64 users", "llama-70b-chat", users(64))
WIDE = Case("Llama 405B, TP32, 4 users", "llama-70b-chat", {"model": "llama-3.1-405b", "parallel.tp": 32} | users(4))
# A shared prompt leaves almost no prefill, as in a decode pool.
DECODING = {"requests.prompt_tokens": 1024, "requests.shared_tokens": 1023, "requests.output_tokens": 128}
EXPERTS = Case(
    "DeepSeek-V3, EP64, 4096 users, decode", "deepseek-v3-chat", {"parallel.ep": 64} | DECODING | users(4096, 1)
)
PROMPTS = {"requests.prompt_tokens": 4096, "requests.output_tokens": 1, "engine.step_tokens": 16384}
PREFILL = Case(
    "DeepSeek-V3, EP32, 16,384 tokens a GPU, prefill",
    "deepseek-v3-chat",
    {"parallel.ep": 32} | PROMPTS | users(128, 1),
    "serving.ttft_s.mean",
)
CASES = [
    DENSE,
    Case("Llama 70B, TP8, 1 user", "llama-70b-chat", users(1)),
    Case("Llama 70B, TP8, captured decode step", "llama-70b-decode", {}, "time_s"),
    WIDE,
    EXPERTS,
    Case("DeepSeek-V3, EP256, 4096 users, chat", "deepseek-v3-chat", {}),
    Case("DeepSeek-V3, EP256, captured decode step", "deepseek-v3-decode", {}, "time_s"),
    Case("Llama 405B, 100,000-token prompts", "long-context", {}, "serving.ttft_s.mean"),
    Case("Llama 70B, best of 8", "best-of-n", {}, "serving.latency_s.mean"),
    Case("Llama 70B, chip-design agent", "chip-design-agent", {}, "serving.latency_s.mean"),
]
STUDIED = [DENSE, EXPERTS]
CAPTURED = {
    "Llama 70B, TP8, decode": "llama-70b-decode",
    "Llama 70B, TP8, prefill": "llama-70b-prefill",
    "DeepSeek-V3, EP256, decode": "deepseek-v3-decode",
    "DeepSeek-V3, EP32, prefill": "deepseek-v3-prefill",
}

ONE_REQUEST = {"Llama 70B, TP8": "llama-70b-one-request", "DeepSeek-V3, TP8, EP8": "deepseek-v3-one-request"}

NIC = {"fabric.endpoint": {"access": "dma", "latency": "1385 ns"}}
STORES = {"fabric.endpoint": {"access": "store", "latency": "50 ns"}}
TWO_TIERS = {"fabric.layout": {"kind": "leaf-spine", "gpus_per_leaf": 32, "links_per_spine": 8}}
BEST_NVLINK = {"gpus": 64, "fabric.layout": "single-tier", "fabric.framing": "nvlink-header-only"}
NO_SOFTWARE, LOADS = {"library": "ideal"}, {"library": "vllm"}
NO_PACKING, SMALL_STORES = {"fabric.framing.commands_per_packet": 1}, {"fabric.endpoint.store_size": "64 B"}
SLOW_SWITCH = {"fabric.switch.latency": "3.8 us"}
DIRTY = {"fabric.link_retry": False, "fabric.link.ber": 8e-4}
# Changes to Scale-Up Ethernet, and to the NVLink that it is held against.
WHAT_IFS: dict[str, tuple[Settings, Settings]] = {
    "The presets": ({}, {}),
    "NVLink's overhead is 16 B a packet, not 32 B": ({}, {"fabric.framing": "nvlink-header-only"}),
    "16 B, and NVLink in one tier of 64 GPUs": ({}, BEST_NVLINK),
    "16 B, one tier, and no library time on either fabric": (NO_SOFTWARE, BEST_NVLINK | NO_SOFTWARE),
    "Ethernet cannot pack stores into one frame": (NO_PACKING, {}),
    "Both take stores of 64 B, and Ethernet cannot pack them": (SMALL_STORES | NO_PACKING, SMALL_STORES),
    "Ethernet answers every store, as SUE-T's delivery mode": ({"fabric.framing": "sue-t-delivery"}, {}),
    "Ethernet may have 256 KiB outstanding, not 4.5 MiB": ({"fabric.endpoint.outstanding": "256 KiB"}, {}),
    "Ethernet's links are 30 m of fibre": ({"fabric.link": {"length": "30 m", "medium": "optical"}}, {}),
    "Ethernet's switch takes 3.8 us": (SLOW_SWITCH, {}),
    "The same, with vLLM's kernels, which load, on both": (SLOW_SWITCH | LOADS, LOADS),
    "Ethernet sits behind a NIC": (NIC, {}),
    "A NIC, and no library time on either fabric": (NIC | NO_SOFTWARE, NO_SOFTWARE),
    "Ethernet's switch does not reduce": ({"fabric.switch.reduction": False}, {}),
    "Ethernet has NVLink's two tiers, with ECMP": (TWO_TIERS, {}),
    "Ethernet has half the bandwidth": ({"fabric.link.rate": "100 Gb/s"}, {}),
    "Ethernet has 800 Gb/s a GPU, not 3.6 Tb/s": ({"fabric.layout.planes": 4}, {}),
    "Ethernet has no link retry, and a BER of 8e-4": (DIRTY, {}),
    "The same, with a timeout of 8.4 ms and not 20 us": (DIRTY | {"fabric.transport.timeout": "8.4 ms"}, {}),
}
OVERLAPS = {"none": {}, "two micro-batches": {"parallel.micro_batches": 2}, "`overlap: tile`": {"overlap": "tile"}}
OUTAGE = {"at": "2 s", "duration": "200 ms", "node": "switch0"}
OUTAGES = {
    "None": [],
    "One of the 18 switches": [OUTAGE | {"plane": 0}],
    "The same, detected after 50 ms": [OUTAGE | {"plane": 0, "detection": "50 ms"}],
    "All 18": [OUTAGE],
}


def measured(case: Case, points: list[Settings], folder: str) -> list[dict[str, Any]]:
    swept = fs.sweep("sue-256", case.workload, points, set={"gpus": 256} | case.settings, out=folder)
    if errors := [point.error for point in swept.points if point.error]:
        raise fs.SimulationError(f"{case.name}: {errors[0]}")
    return swept.runs


def percent(share: float) -> str:
    return f"{share:+z.1%}"


def flagged(share: float) -> str:
    return f"**{percent(share)}**" if share > WITHIN else percent(share)


def workloads(folder: str) -> Rows:
    *others, nvlink = FABRICS.values()
    rows, ratios = [["Workload", "Measure", nvlink, *others, f"Tokens/s/GPU: {nvlink} / {' / '.join(others)}"]], []
    for case in CASES:
        runs = measured(case, [{"topology": name} for name in FABRICS], folder)
        *values, reference = (measure(run, case.metric) for run in runs)
        unit = unit_of(case.metric, reference)
        rates = [run["serving"]["output_tokens_per_s_per_gpu"] for run in runs[-1:] + runs[:-1] if "serving" in run]
        gaps = [flagged(value / reference - 1) for value in values]
        rate_text = " / ".join(f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}" for rate in rates)
        rows.append([case.name, unit.title, unit.text(reference), *gaps, rate_text or "-"])
        ratios.append([value / reference for value in values])
    save_picture(picture(ratios), PAGE.with_suffix(".png"))
    ranges = [f"{percent(min(column) - 1)} to {percent(max(column) - 1)}" for column in zip(*ratios, strict=True)]
    return [*rows, ["**All of these**", "", "", *ranges, ""]]


def enhancements(folder: str) -> Rows:
    accesses = {"`dma`": NIC, "`store`": STORES, "`dma` to `store`": {}}
    found = {
        f"{case.name.partition(',')[0]}, {access}": fs.explain(
            case.workload, "roce-256", "sue-256", set=case.settings | changes, out=folder
        )
        for case in STUDIED
        for access, changes in accesses.items()
    }
    groups = list(list(found.values())[-1].shares)
    rows = [["Workload, access", "RoCE's TPOT (ms)", *(group.capitalize() for group in groups), "All"]]
    for name, one in found.items():
        shares = [percent(one.shares[group] / one.start) if group in one.shares else "-" for group in groups]
        rows.append([name, f"{one.start * 1e3:.2f}", *shares, percent(one.end / one.start - 1)])
    return rows


def fusion(folder: str) -> Rows:
    *others, nvlink = FABRICS.values()
    rows = [["Step", "Kernels", f"{nvlink} (ms)", "Network's share of that", *others]]
    for name, preset in CAPTURED.items():
        for kernels, workload in (("unfused", f"{preset}-unfused"), ("fused", preset)):
            *runs, reference = measured(Case(name, workload, {}), [{"topology": name} for name in FABRICS], folder)
            time_s = reference["time_s"]
            share = 1 - reference["breakdown_s"]["compute"] / time_s
            gaps = [flagged(run["time_s"] / time_s - 1) for run in runs]
            rows.append([name, kernels, f"{time_s * 1e3:.1f}", f"{share:.0%}", *gaps])
    return rows


def megakernel(folder: str) -> Rows:
    cases = [
        (kernels, Case(f"{name}, one request, captured", preset + suffix, {}, "time_s"))
        for name, preset in ONE_REQUEST.items()
        for kernels, suffix in (("fused", "-fused"), ("megakernel", ""))
    ]
    served = [
        Case("Llama 70B, TP8, 1 user", "llama-70b-chat", users(1) | DECODING),
        WIDE._replace(settings=WIDE.settings | DECODING),
    ]
    served += [
        case._replace(name=f"{case.name}, no library time", settings=case.settings | NO_SOFTWARE) for case in served
    ]
    for case in served:
        for kernels in ("fused", "megakernel"):
            cases.append((kernels, case._replace(settings=case.settings | {"kernels": kernels})))
    *others, nvlink = FABRICS.values()
    rows = [["Workload", "Kernels", f"{nvlink} (ms)", *others, "Slowest switch"]]
    for kernels, case in cases:
        runs = measured(case, [{"topology": name} for name in FABRICS], folder)
        *values, reference = (measure(run, case.metric) for run in runs)
        gaps = [flagged(value / reference - 1) for value in values]
        search = {"between": ("250 ns", "16 us"), "metric": case.metric, "set": case.settings}
        switch = fs.break_even(case.workload, "sue-256", "nvlink-256", "fabric.switch.latency", WITHIN, **search)
        rows.append([case.name, kernels, f"{reference * 1e3:.2f}", *gaps, switch.value or switch.verdict])
    return rows


def break_evens(_: str) -> Rows:
    no_retry = {"extends": "sue-256", "fabric": {"link_retry": False}}
    searches: list[tuple[str, str, Any, str, tuple[Any, Any] | None]] = [
        ("Slowest switch", "250 ns", "sue-256", "fabric.switch.latency", ("1 us", "16 us")),
        ("Least link rate, on 18 planes", "200 Gb/s", "sue-256", "fabric.link.rate", ("50 Gb/s", "200 Gb/s")),
        ("Highest BER before FEC, with link retry", "0.0002", "sue-256", "fabric.link.ber", (6e-4, 2e-3)),
        ("The same without retry", "-", no_retry, "fabric.link.ber", (4e-4, 1.2e-3)),
    ]
    rows = [["", "Preset", *(case.name for case in STUDIED)]]
    for name, preset, topology, key, between in searches:
        found = [
            fs.break_even(case.workload, topology, "nvlink-256", key, WITHIN, between=between, set=case.settings)
            for case in STUDIED
        ]
        rows.append([name, preset, *(one.value or one.verdict for one in found)])
    return rows


def what_ifs(folder: str) -> Rows:
    cases, columns = [DENSE, WIDE, EXPERTS], []
    points = [
        {"topology": topology} | changes
        for pair in WHAT_IFS.values()
        for topology, changes in zip(("sue-256", "nvlink-256"), pair, strict=True)
    ]
    for case in cases:
        values = [measure(run, TPOT) for run in measured(case, points, folder)]
        columns.append([flagged(ours / theirs - 1) for ours, theirs in zip(values[::2], values[1::2], strict=True)])
    return [["If", *(case.name for case in cases)], *map(list, zip(WHAT_IFS, *columns, strict=True))]


def bandwidth(folder: str) -> Rows:
    rows = [["Workload", "Measure", "Overlap", "3.6 Tb/s a GPU", "A quarter of that", "Cost"]]
    for case in (EXPERTS, PREFILL):
        for name, overlap in OVERLAPS.items():
            points = [overlap | {"fabric.link.rate": rate} for rate in ("200 Gb/s", "50 Gb/s")]
            full, quarter = (measure(run, case.metric) for run in measured(case, points, folder))
            unit = unit_of(case.metric, full)
            rows.append([case.name, unit.title, name, unit.text(full), unit.text(quarter), flagged(quarter / full - 1)])
    return rows


def outage(folder: str) -> Rows:
    case = DENSE._replace(settings=DECODING | users(64, 1) | {"requests.output_tokens": 512})
    metrics = {"Longest gap between tokens (ms)": "serving.itl_s.max", "TPOT p99 (ms)": "serving.tpot_s.p99"}
    runs = measured(case, [{"faults": faults} for faults in OUTAGES.values()], folder)
    times = [[f"{measure(run, metric) * 1e3:.1f}" for run in runs] for metric in metrics.values()]
    return [["Down for 200 ms", *metrics], *map(list, zip(OUTAGES, *times, strict=True))]


def assumed_inputs(folder: str) -> Rows:
    rows = [["Workload", "Inputs", "Worst single change", "Gap there", "Overturned by"]]
    for case in STUDIED:
        only = ["fabric", "library", "engine"]
        found = fs.sensitivity(
            case.workload, "sue-256", "nvlink-256", WITHIN, ranges=True, only=only, set=case.settings, out=folder
        )
        gap, change = max(
            (ours / theirs - 1, f"`{swing.key}` = {value} ({', '.join(swing.of)})")
            for swing in found.inputs
            for value, ours, theirs in zip(swing.values, swing.measured, swing.references, strict=True)
            if ours and theirs
        )
        rows.append([case.name, str(len(found.inputs)), change, flagged(gap), "; ".join(found.overturned_by) or "none"])
    return rows


def picture(ratios: list[list[float]]) -> go.Figure:
    figure = new_figure("Against NVLink, simulated", "more time than on NVLink (%)", height=760)
    names = [f"{case.name}<br>{unit_of(case.metric, 1).title.partition(' (')[0]}" for case in CASES]
    for (fabric, values), colour in zip(
        zip(FABRICS.values(), zip(*ratios, strict=True), strict=False), fabric_colours(list(FABRICS)), strict=False
    ):
        gaps, text = [100 * (value - 1) for value in values], [percent(value - 1) for value in values]
        figure.add_bar(x=gaps, y=names, text=text, name=fabric, orientation="h", marker_color=colour)
    figure.update_traces(textposition="outside", textfont_size=11, constraintext="none")
    low, high = 100 * (min(map(min, ratios)) - 1), 100 * (max(map(max, ratios)) - 1)
    room = (high - low) / 9
    figure.update_xaxes(range=[low - room, high + room], zerolinecolor=fabric_colours(["nvlink-256"])[0])
    figure.update_yaxes(autorange="reversed", ticklabelstandoff=8)
    return figure.update_layout(width=900, legend={"x": 1, "xanchor": "right", "y": 0, "yanchor": "bottom"})


def save_picture(figure: go.Figure, path: Path) -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium or not find_spec("playwright"):
        print(f"{path} is left as it was: it needs Chromium and playwright", file=sys.stderr)
        return
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(device_scale_factor=1.5, offline=True)
        page.set_content(figure.to_html(config={"staticPlot": True}))
        page.locator(".svg-container").screenshot(path=path)


SECTIONS = {
    one.__name__: one
    for one in (workloads, fusion, megakernel, enhancements, break_evens, bandwidth, outage, what_ifs, assumed_inputs)
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or SECTIONS:
            header, *rows = SECTIONS[name](folder)
            table = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
            before, after = re.split(
                rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", PAGE.read_text("utf-8"), maxsplit=1
            )
            PAGE.write_text(before + table + after, "utf-8")
            print(f"{table}{sum(os.times()[:4]):.0f} CPU seconds so far\n", flush=True)


if __name__ == "__main__":
    main()
