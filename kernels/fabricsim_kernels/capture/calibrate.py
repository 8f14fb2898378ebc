"""`fabricsim calibrate`: time the grid of ops, then whole steps that the grid does not hold."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import TypeVar

import torch

from fabricsim.compute import grid
from fabricsim.compute.calibration import (
    FORMAT,
    Calibration,
    Datasheet,
    Load,
    Measurement,
    StepCheck,
    load_calibration,
    save_calibration,
)
from fabricsim.compute.grid import HeldOut
from fabricsim.compute.ops import KernelSet, Op
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch, step_blocks
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.errors import InputError
from fabricsim_kernels.capture import fused_grid
from fabricsim_kernels.capture.gpu import Gpu
from fabricsim_kernels.capture.steps import Chooser, Step
from fabricsim_kernels.capture.trials import try_op
from fabricsim_kernels.registry import IMPLEMENTATIONS

log = logging.getLogger("fabricsim")

Case = TypeVar("Case")
Timed = TypeVar("Timed")

_SAVE_EVERY_S = 5
_STEP_LAYERS = 16
_STEADY_S = 0.5


def _start(gpu: Gpu, accelerator: Accelerator, path: Path) -> Calibration:
    """What `path` holds of an earlier sitting, or else an empty calibration."""
    sets = {name: kernel.kernels for kernels in IMPLEMENTATIONS.values() for name, kernel in kernels.items()}
    sheet = Datasheet(**{key: getattr(accelerator, key) for key in Datasheet.model_fields})
    fresh = Calibration(
        format=FORMAT, gpu=gpu.name, datasheet=sheet, software=gpu.software, implementations=sets, measurements=()
    )
    if not path.exists():
        return fresh
    earlier = load_calibration(path)
    # A later release may bring kernels for new kinds of op, which leave the old times as they are.
    timed = {name for row in earlier.measurements for name in IMPLEMENTATIONS[row.op]}
    added = {name: kernels for name, kernels in sets.items() if name not in timed}
    earlier = earlier.model_copy(update={"implementations": earlier.implementations | added})
    for key in ("gpu", "datasheet", "software", "implementations"):
        if getattr(earlier, key) != getattr(fresh, key):
            raise InputError(f"{path}: {key}: differs from this run's, so it cannot be resumed; write to another file")
    log.info("resuming %s after %d shapes", path, len(earlier.measurements))
    return earlier


def _measure(gpu: Gpu, op: Op, failures: Counter[tuple[str, str, str]]) -> Measurement:
    try:
        trial = try_op(gpu, op, IMPLEMENTATIONS[op.kind].values())
        failures.update((op.kind, name, reason) for name, reason in trial.failures.items())
        time_ns = {name: max(1.0, round(ns, 0)) for name, ns in trial.time_ns.items()}
    except torch.OutOfMemoryError:
        time_ns = {}
    return Measurement(op=op.kind, shape=op.shape, precision=op.precision, time_ns=time_ns)


def _time_step(gpu: Gpu, shard: Shard, batch: Batch, kernels: KernelSet, sheet: Datasheet) -> Load:
    chooser = Chooser(gpu, kernels)
    blocks = chooser.fuse(shard, step_blocks(shard, batch))
    time_ns = Step(blocks, chooser).time_ns(_STEADY_S)
    ops = [(block.repeat, op) for block in blocks for _, op in block.items if isinstance(op, Op)]
    alone_ns = sum(repeat * chooser.alone_ns[op] for repeat, op in ops)
    arithmetic_ns = sum(repeat * op.work()[0] / sheet.flops(op.kind, op.precision) * 1e9 for repeat, op in ops)
    return Load(kernels=kernels, time_ns=round(time_ns), alone_ns=round(alone_ns), arithmetic_ns=round(arithmetic_ns))


def _runnable(gpu: Gpu, shard: Shard) -> Shard:
    shard = replace(shard, model=shard.model.with_layers(_STEP_LAYERS))
    return shard if gpu.has_fp8 else replace(shard, weights="bf16", cache="bf16", traffic="bf16")


def _check_step(gpu: Gpu, case: HeldOut, sheet: Datasheet) -> StepCheck:
    shard, batch = _runnable(gpu, case.shard()), case.batch
    load = _time_step(gpu, shard, batch, case.kernels, sheet)
    log.debug("%s", load)
    return StepCheck(
        **{key: getattr(case, key) for key in ("model", "tp", "ep", "kernels", "blind")},
        **{key: getattr(batch, key) for key in ("decode_requests", "decode_context", "new_tokens", "chunks")},
        precision=shard.weights,
        cache=shard.cache,
        layers=_STEP_LAYERS,
        time_ns=load.time_ns,
    )


def _each_that_fits(what: str, cases: Sequence[Case], run: Callable[[Case], Timed]) -> tuple[Timed, ...]:
    timed = []
    for number, case in enumerate(cases, start=1):
        log.info("%s %d of %d", what, number, len(cases))
        try:
            timed.append(run(case))
        except (torch.OutOfMemoryError, InputError) as error:
            log.warning("note: skipped it (%s)", str(error)[:200])
    return tuple(timed)


def calibrate_gpu(gpu: Gpu, accelerator: Accelerator, path: Path, limit_s: float) -> Calibration:
    """Saves as it goes. After `limit_s` it leaves the rest of the grid for another sitting."""
    earlier, start_s, saved_s = _start(gpu, accelerator, path), monotonic(), monotonic()
    measurements, sheet = list(earlier.measurements), earlier.datasheet
    whole: dict[str, object] = {}
    failures: Counter[tuple[str, str, str]] = Counter()

    def save() -> Calibration:
        elapsed_s = round(earlier.elapsed_s + monotonic() - start_s)
        latest = earlier.model_copy(update=whole | {"measurements": tuple(measurements), "elapsed_s": elapsed_s})
        save_calibration(latest, path)
        return latest

    if not gpu.has_fp8:
        log.warning("note: %s has no FP8 kernels; FP8 times will be scaled from BF16", gpu.name)
    done = {measurement.key for measurement in measurements}
    shapes = fused_grid.extended(grid.grid())
    waiting = [op for op in shapes if op not in done and (gpu.has_fp8 or op.precision == "bf16")]
    try:
        for number, op in enumerate(waiting):
            if monotonic() - start_s > limit_s:
                log.warning("note: out of time with %d shapes left; run it again to add them", len(waiting) - number)
                break
            measurements.append(_measure(gpu, op, failures))
            if monotonic() - saved_s > _SAVE_EVERY_S:
                log.info("%d of %d shapes, %d s", len(measurements), len(done) + len(waiting), save().elapsed_s)
                saved_s = monotonic()
        for (kind, name, reason), count in failures.items():
            log.warning("note: on %d shapes %s cannot use '%s': %s", count, kind, name, reason)
        if skipped := sum(not measurement.time_ns for measurement in measurements):
            log.warning("note: %d shapes were skipped, since they do not fit or nothing can run them", skipped)
        whole["loads"] = earlier.loads or _each_that_fits(
            "step under load", grid.loads(), lambda load: _time_step(gpu, _runnable(gpu, load[0]), *load[1:], sheet)
        )
        save()
        cases = [] if earlier.steps else [*grid.HELD_OUT, *fused_grid.HELD_OUT]
        cases += [] if any(step.blind for step in earlier.steps) else grid.blind_steps()
        whole["steps"] = earlier.steps + _each_that_fits("held-out step", cases, lambda c: _check_step(gpu, c, sheet))
    finally:
        calibration = save()
    return calibration
