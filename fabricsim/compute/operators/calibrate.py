"""From tables of operator timings to one card's calibration."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from fabricsim.compute.calibration import FORMAT, Calibration, Datasheet
from fabricsim.compute.operators.fit import Fitted, fit_kernels
from fabricsim.compute.operators.tables import Timing, UnknownTable, read_timings
from fabricsim.compute.sources import calibration_name, op_times
from fabricsim.files.columns import Account
from fabricsim.spec import presets
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import validate
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.resolve import Source, resolve
from fabricsim.spec.units import PS_PER_NS


def _is_named(gpu: str, accelerator: str) -> bool:
    """'NVIDIA H100 80GB' is `h100-sxm`, 'MI300X-class' is `mi300x`, and 'GB200' is not `b200`."""
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    return gpu.lower() == accelerator.lower() or accelerator.lower().removesuffix("-sxm") in words


def _read(paths: Sequence[Path], columns: Mapping[str, str] | None) -> tuple[list[Timing], Account]:
    timings, notes, account = [], [], Account()
    for path in paths:
        try:
            timings += read_timings(path, columns, account)
        except UnknownTable as error:
            notes.append(str(error))
    if not timings:
        raise InputError(notes[0])
    account.warnings += [f"left out {note}" for note in notes]
    return timings, account


def _choose_gpu(names: Collection[str], gpu: str | None, accelerator: Accelerator | None) -> str:
    """Blank if the tables name none."""
    if gpu and names:
        if not (found := [name for name in names if name.lower() == gpu.lower()]):
            raise InputError(f"--gpu: the tables have no '{gpu}'; {suggest(gpu, names)}")
        return found[0]
    if len(names) <= 1:
        return next(iter(names), gpu or "")
    if len(found := [name for name in names if accelerator and _is_named(name, accelerator.name)]) != 1:
        raise InputError(f"the tables hold {', '.join(sorted(names))}; choose one with --gpu")
    return found[0]


def calibrate(
    paths: Sequence[Path],
    source: Source | None,
    gpu: str | None,
    credit: str | None,
    base: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> tuple[Calibration, list[Fitted], Account]:
    """The calibration, its fits beside their timings, and the account. `base` is by default the accelerator's own."""
    accelerator = None if source is None else validate(Accelerator, resolve("accelerator", source))
    timings, account = _read(paths, columns)
    gpu = _choose_gpu({each.gpu for each in timings} - {""}, gpu, accelerator)
    if accelerator is None:
        if not (named := [name for name in presets.preset_names("accelerator") if _is_named(gpu, name)]):
            problem = f"no accelerator preset is '{gpu}'" if gpu else "the tables name no GPU"
            raise InputError(f"{problem}; give its datasheet with --accelerator FILE")
        accelerator = validate(Accelerator, resolve("accelerator", named[0]))
    sheet = Datasheet(**accelerator.model_dump(include=set(Datasheet.model_fields)))
    base = base or calibration_name(accelerator)
    base_times = op_times(accelerator, "fused", base)
    own = (each for each in timings if each.gpu in (gpu, ""))
    fitted, left_out = fit_kernels(own, sheet, lambda op: base_times.time_ps(op) / PS_PER_NS)
    if not fitted:
        raise InputError(f"{paths[0]}: nothing can be fitted; {left_out[0]}")
    fits = tuple(each.fit for each in fitted)
    calibration = Calibration(
        format=FORMAT, gpu=gpu or sheet.name, datasheet=sheet, credit=credit, base=base, fits=fits
    )
    account.warnings += left_out
    return calibration, fitted, account
