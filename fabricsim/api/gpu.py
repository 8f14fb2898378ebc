"""The two calls that need a GPU: `capture` and `calibrate`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from fabricsim.api.views import View, remembering_inputs
from fabricsim.compute.calibration import Calibration
from fabricsim.compute.model import load_model
from fabricsim.compute.ops import KernelSet, Precision
from fabricsim.compute.scoring import StepScore, score_steps
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch
from fabricsim.files.writing import check_output
from fabricsim.report.tables import Table
from fabricsim.results.header import header
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import KeyProblem, Spec, validate
from fabricsim.spec.document import Document
from fabricsim.spec.errors import InputError
from fabricsim.spec.experts import ExpertSettings
from fabricsim.spec.resolve import resolve
from fabricsim.spec.topology import MAX_GPUS
from fabricsim.spec.units import Count
from fabricsim.traces.files import save_trace
from fabricsim.traces.format import Kernel, Trace

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from fabricsim_kernels.capture.gpu import Gpu


def require_gpu_extra() -> None:
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        raise InputError(f"this needs {' and '.join(missing)}; install the gpu extra: pip install 'fabricsim[gpu]'")


def open_gpu() -> "Gpu":
    require_gpu_extra()
    from fabricsim_kernels.capture.gpu import Gpu

    return Gpu()


class _Request(Spec):
    phase: Literal["decode", "prefill"]
    batch: Count | None = Field(le=2**14)
    context: Count = Field(le=2**24)
    new_tokens: Count | None
    tp: Count
    pp: Count
    ep: Count
    precision: Precision
    cache: Precision | None
    traffic: Precision | None
    kernels: KernelSet
    mode: Literal["graph", "eager"]
    layers: Count | None = Field(le=4096)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.new_tokens or 1) > self.context:
            raise KeyProblem("new_tokens", f"is more than the context of {self.context}, which includes them; lower it")
        if max(self.tp, self.ep) * self.pp > MAX_GPUS:
            raise KeyProblem("ep", f"with tp and pp, makes more than the limit of {MAX_GPUS} GPUs; lower it")
        if self.as_batch().tokens > 2**20:
            raise KeyProblem("batch", f"makes more than {2**20:,} tokens in one step; lower it")
        return self

    def as_batch(self) -> Batch:
        if self.phase == "decode":
            requests = self.batch or 64
            return Batch(requests, requests * self.context, self.new_tokens or 1)
        new = self.new_tokens or self.context
        return Batch(chunks=((self.context - new, new),) * (self.batch or 1))


@dataclass(frozen=True, repr=False)
class Capture(View):
    """A captured step: its `trace`, and the `path` that it was written to."""

    trace: Trace
    path: Path

    def _time_ns(self) -> dict[tuple[str, str], float]:
        """Time spent in each op and implementation, summed over the pipeline stages."""
        totals: Counter[tuple[str, str]] = Counter()
        for block in (block for program in self.trace.programs for block in program.blocks):
            for op in block.ops:
                if isinstance(op, Kernel):
                    totals[op.op or op.name, op.implementation or ""] += round(block.repeat * op.time_ns)
        return dict(totals.most_common())

    def to_dict(self) -> dict[str, Any]:
        ops = [{"op": op, "implementation": name, "time_s": ns / 1e9} for (op, name), ns in self._time_ns().items()]
        return header("capture") | {"trace": str(self.path), "source": self.trace.source.model_dump(), "ops": ops}

    def figures(self) -> "list[go.Figure]":
        from fabricsim.report.style import label, new_figure

        times = self._time_ns()
        names = [label(f"{op} ({name})") for op, name in times]
        return [new_figure(self._title(), "", "time (ms)").add_bar(x=names, y=[ns / 1e6 for ns in times.values()])]

    def _title(self) -> str:
        return f"{self.path}: {self.trace.ranks} ranks, from {self.trace.source.gpu}"

    def _summary(self) -> tuple[list[Table], list[str]]:
        times = {f"{op} ({name})": ns for (op, name), ns in self._time_ns().items()}
        times["all kernels"] = total_ns = sum(times.values())
        rows = [[name, f"{ns / 1e6:.3f}", f"{ns / total_ns:.1%}"] for name, ns in times.items()]
        return [Table(self._title(), ["op", "time (ms)", "share"], rows)], self.trace.source.details.get("notes", [])


@remembering_inputs
def capture(
    model: str | Path,
    output: str | Path | None = None,
    *,
    phase: str = "decode",
    batch: int | None = None,
    context: int = 4096,
    new_tokens: int | None = None,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    precision: str = "bf16",
    cache: str | None = None,
    traffic: str | None = None,
    kernels: str = "megakernel",
    mode: str = "graph",
    layers: int | None = None,
    use: Mapping[str, str] | None = None,
    skew: float | None = None,
    expert_load: str | Path | None = None,
    redundant_experts: int | str | None = None,
) -> Capture:
    """Time one rank's part of a step on this GPU, and write the trace of all ranks. `use`: op to implementation.

    With any of the last three, which are as in a workload, the experts get the load of each layer's busiest GPU.
    """
    arguments = dict(locals())
    given = {key: value for key, value in arguments.items() if key in _Request.model_fields}
    request = validate(_Request, Document("capture", given))
    shape = load_model(model)
    load = {key: value for key, value in arguments.items() if key in ExpertSettings.model_fields and value is not None}
    experts = validate(ExpertSettings, Document("capture", load)) if load else None
    if load and not shape.expert_layers:
        raise InputError(f"capture: {min(load)}: {shape.name} has no experts; drop it")
    precisions = request.precision, request.cache or request.precision, request.traffic or request.precision
    try:
        shard = Shard(
            shape.with_layers(request.layers or shape.layers), request.tp, request.pp, request.ep, *precisions
        )
    except KeyProblem as problem:
        raise InputError(f"capture: {problem.key}: {problem}") from None
    require_gpu_extra()
    from fabricsim_kernels.capture.model import capture_step
    from fabricsim_kernels.capture.process import in_fresh_process

    path = check_output(output or f"{Path(shape.name).name}-{phase}.trace.json", "trace")
    step = shard, request.as_batch(), request.kernels, request.mode == "graph", dict(use or {}), experts
    trace = in_fresh_process(lambda notes: capture_step(open_gpu(), *step, notes))
    save_trace(trace, path)
    return Capture(trace, path)


@dataclass(frozen=True, repr=False)
class Calibrated(View):
    """A `calibration`, the `path` that it was written to, and its `scores` on whole steps that it did not fit."""

    calibration: Calibration
    path: Path
    scores: list[StepScore]

    def to_dict(self) -> dict[str, Any]:
        errors = [abs(score.error) for score in self.scores]
        steps = [
            {"step": score.label, "measured_s": score.step.time_ns / 1e9, "predicted_s": score.predicted_ns / 1e9}
            for score in self.scores
        ]
        head = header("calibrate") | {"calibration": str(self.path), "gpu": self.calibration.gpu}
        worst = {"median_error": median(errors) if errors else None, "worst_error": max(errors, default=None)}
        return head | {"shapes": len(self.calibration.measurements), "steps": steps} | worst

    def figures(self) -> "list[go.Figure]":
        from fabricsim.report.style import label, new_figure

        figure = new_figure(self._title(), "measured (ms)", "error of the prediction (%)").update_xaxes(type="log")
        x, y = [score.step.time_ns / 1e6 for score in self.scores], [100 * score.error for score in self.scores]
        return [figure.add_scatter(x=x, y=y, text=[label(score.label) for score in self.scores], mode="markers")]

    def _title(self) -> str:
        return f"{self.path}: {len(self.calibration.measurements)} shapes on {self.calibration.gpu}"

    def _summary(self) -> tuple[list[Table], list[str]]:
        rows = [
            [score.label, f"{score.step.time_ns / 1e6:.3f}", f"{score.predicted_ns / 1e6:.3f}", f"{score.error:+.1%}"]
            for score in self.scores
        ]
        if rows:
            summary = self.to_dict()
            rows += [[name, "", "", f"{summary[f'{name}_error']:.1%}"] for name in ("median", "worst")]
        return [Table(self._title(), ["held-out step", "measured (ms)", "predicted (ms)", "error"], rows)], []


@remembering_inputs
def calibrate(
    output: str | Path | None = None, *, accelerator: str | Path | None = None, minutes: float = 3
) -> Calibrated:
    """Time a grid of ops on this GPU for at most `minutes`, resuming `output` if it is there, and score the result."""
    if not minutes > 0:
        raise InputError(f"calibrate: minutes: must be more than 0, not {minutes}")
    gpu = open_gpu()
    from fabricsim_kernels.capture.calibrate import calibrate_gpu

    if (name := accelerator or gpu.accelerator) is None:
        raise InputError(f"no accelerator preset is {gpu.name}; give its datasheet with --accelerator FILE")
    datasheet = validate(Accelerator, resolve("accelerator", name))
    path = check_output(output or f"{Path(datasheet.name).name}.calibration.json", "calibration")
    calibration = calibrate_gpu(gpu, datasheet, path, 60 * minutes)
    return Calibrated(calibration, path, score_steps(calibration, datasheet, calibration.steps))
