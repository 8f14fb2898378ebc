"""Fit the shipped calibrations to public operator tables, and print their errors and the H100 control.

    python benchmarks/fit_operators.py operators/

What we know of those particular tables and they do not say is added here, as columns.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from fabricsim.compute.calibration import FOLDER, save_calibration, shipped
from fabricsim.compute.operators.calibrate import calibrate
from fabricsim.compute.operators.terms import FORMATS
from fabricsim.compute.ops import Op
from fabricsim.compute.timing import OpTimes
from fabricsim.spec.stand_ins import preset

NVIDIA = (
    "Fitted to the operator tables of NVIDIA's aiconfigurator-core 0.12.0 (Apache-2.0): "
    "TensorRT-LLM 1.3.0, SGLang 0.5 and vLLM 0.24.0"
)
AMD = "Fitted to the tuned configurations of AMD's aiter at e4048607a5 (MIT), which name the card only by its size"
CALIBRATIONS = {
    "h100-engines": ("H100", NVIDIA),
    "b200": ("B200", NVIDIA),
    "gb200": ("GB200", NVIDIA),
    "gb300": ("GB300", NVIDIA),
    "mi300x": ("MI300X-class", AMD),
    "mi355x": ("MI355X-class", AMD),
}
DEEPSEEK_V3 = {"hidden": 7168, "width": 2048, "topk": 8, "experts": 256}


def annotated(name: str, table: pd.DataFrame) -> pd.DataFrame:
    if name == "moe_wide_sglang":
        return table.assign(framework="sglang", dispatched=1, **DEEPSEEK_V3)
    if name == "moe_wide_trtllm":
        # It counts the tokens that reach the rank, each of which had eight chances to.
        share = 1 - (1 - table.rank0_num_tokens / table.tokens) ** (1 / 8)
        rows, slots = (8 * share * table.tokens).round(), table.slots // table.ep
        read = (slots * (1 - (1 - 1 / slots) ** rows)).round()
        return table.assign(framework="trtllm", dispatched=1, permutes=1, rows=rows, experts_read=read, **DEEPSEEK_V3)
    if name == "amd_moe":
        # The FP8 tuner gave one time to whole ranges of tokens, where it had not timed each.
        shape = ["gpu", "dtype", "hidden", "width", "topk", "experts"]
        return table[~table.duplicated([*shape, "time_us"], keep=False)]
    if name == "gemm":
        # TensorRT-LLM's rows first search the input for its scale, in about 10 us. Served checkpoints bring theirs.
        # Its NVFP4 rows take up to twice the other engines' at small batches, which its served models do not show.
        return table[(table.framework != "trtllm") | ~table.dtype.isin(["fp8", "nvfp4"])]
    if name == "moe":
        # Its low-latency NVFP4 kernel is slower on the "balanced" load than on a skewed one, so that was not balanced.
        table = table[(table.dtype != "nvfp4") | (table.distribution != "balanced")]
        # SGLang's Triton kernel reads 4-bit weights at a fifth of the others' rate, and deployments choose another.
        table = table[(table.kernel != "sglang_fused_moe_triton") | (table.dtype != "w4a16_mxfp4")]
        # All three engines can run FlashInfer's kernels. These two were not timed through each of them.
        nvfp4 = table.query("framework == 'sglang' and gpu == 'GB300' and dtype == 'nvfp4'").assign(framework="trtllm")
        return pd.concat([table, nvfp4, table[table.dtype == "w4a8_mxfp4_mxfp8"].assign(framework="vllm")])
    return table


def control(tables: list[Path]) -> pd.DataFrame:
    """Each H100 row over the time of our own kernels, alone, for the same op and what the row includes."""
    ours = shipped("h100-sxm").model_copy(update={"loads": ()})
    times, rows = OpTimes(ours, preset("h100-sxm"), "fused"), []
    for fit, timings, _ in calibrate(tables, None, "H100", None)[1]:
        precision = FORMATS[fit.number_format].precision
        for each in timings:
            if fit.op == "experts":
                read, count, _, hidden, weights = each.shape
                width = weights // (3 * hidden)
                products = ((read, count, 2 * width, hidden), (read, count, hidden, width))
                ops = [Op("grouped_gemm", shape, precision) for shape in products]
                ops.append(Op("swiglu", (count, width), "fp8"))
                ops += [] if fit.dispatched else [Op("gather", (count, hidden), "fp8")]
            else:
                ops = [Op(fit.op, each.shape, precision)]
            ratio = 1000 * each.time_ns / sum(map(times.time_ps, [*ops, *each.includes]))
            rows.append({"op": fit.op, "format": fit.number_format, "engine": fit.engine, "ratio": ratio})
    return pd.DataFrame(rows).pivot_table("ratio", ["op", "format"], "engine", "median").round(2)


def main(folder: str) -> None:
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        tables = [Path(scratch) / path.name for path in sorted(Path(folder).glob("*.csv"))]
        for path in tables:
            annotated(path.stem, pd.read_csv(Path(folder) / path.name)).to_csv(path, index=False)
        for name, (gpu, credit) in CALIBRATIONS.items():
            base = "h100-sxm" if gpu == "H100" else "h200-sxm"
            calibration, fitted, account = calibrate(tables, None, gpu, credit, base)
            save_calibration(calibration, FOLDER / f"{name}.json")
            print(*(f"{gpu}: {warning}\n" for warning in account.warnings), sep="", end="")
            for each in fitted:
                errors += [{"gpu": gpu, "op": each.fit.op, "error": abs(error)} for error in each.errors]
        print(f"The H100 rows over our own kernels, at the median:\n{control(tables)}")
    for percentile in (50, 90):
        table = (
            pd.DataFrame(errors)
            .dropna()
            .pivot_table(
                "error", "gpu", "op", lambda values, at=percentile: 100 * np.percentile(values, at), margins=True
            )
        )
        print(f"Error on shapes left out, in %, at the {percentile}th percentile:\n{table.round(1).to_string()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
