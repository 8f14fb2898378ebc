"""Which calibrations time an accelerator's ops under an engine."""

from functools import partial
from pathlib import Path

from fabricsim.compute.calibration import Calibration, load_calibration, shipped, shipped_names
from fabricsim.compute.operators.times import FittedTimes, KernelChoice
from fabricsim.compute.ops import KernelSet
from fabricsim.compute.timing import OpTimes, Times
from fabricsim.spec import presets
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.stand_ins import like, nearest

# The engines' kernels on the GPUs on which we timed our own.
_HOPPER_ENGINES = "h100-engines"
_ANY_ENGINE = KernelChoice()


def _calibrated_presets() -> tuple[str, ...]:
    return tuple(name for name in shipped_names() if name in presets.preset_names("accelerator"))


def calibration_name(accelerator: Accelerator) -> str:
    """That of the preset that it is like. An A100 has library costs but no kernel times, and takes the nearest."""
    name = like(accelerator)
    return name if name in shipped_names() else nearest(accelerator, _calibrated_presets())


def _hopper_kernels(engine: str) -> Calibration:
    """Every engine that a shipped calibration knows was timed on an H100, so any other name is a mistake."""
    engines = shipped(_HOPPER_ENGINES)
    if not (fits := tuple(fit for fit in engines.fits if fit.engine == engine)):
        fix = suggest(engine, sorted({str(fit.engine) for fit in engines.fits}))
        raise InputError(f"engine.operators: no shipped calibration has kernels of '{engine}'; {fix}")
    return engines.model_copy(update={"fits": fits})


def _times(calibration: Calibration, accelerator: Accelerator, choice: KernelChoice, kernels: KernelSet) -> Times:
    if not calibration.fits:
        return OpTimes(calibration, accelerator, kernels)
    base = partial(_times, shipped(str(calibration.base)), accelerator, choice)
    return FittedTimes(calibration, accelerator, kernels, choice, base)


def op_times(
    accelerator: Accelerator,
    kernels: KernelSet = "fused",
    calibration: Calibration | str | Path | None = None,
    choice: KernelChoice = _ANY_ENGINE,
) -> Times:
    """A `calibration` that is named is used as it is."""
    if calibration is None:
        calibration = shipped(name := calibration_name(accelerator))
        own = _hopper_kernels(choice.engine) if choice.engine else None
        if own and not calibration.fits:
            calibration = own.model_copy(update={"base": name})
    elif not isinstance(calibration, Calibration):
        calibration = load_calibration(calibration)
    return _times(calibration, accelerator, choice, kernels)
