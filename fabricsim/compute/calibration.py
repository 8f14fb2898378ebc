"""The calibration format. Stored calibrations outlive releases: add optional keys, never change a meaning."""

import json
from functools import cache
from pathlib import Path
from typing import Annotated, Final, Literal, Self

from pydantic import Field, model_validator

from fabricsim.compute.operators.terms import FORMATS, SHAPES, Term, amounts
from fabricsim.compute.ops import DIMENSIONS, KernelSet, Op, OpPrecision, Precision
from fabricsim.files.json_files import read_stored
from fabricsim.files.paths import is_file
from fabricsim.files.writing import write_atomically
from fabricsim.spec import presets
from fabricsim.spec.base import KeyProblem, Stored, validate
from fabricsim.spec.document import Document
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.units import Count, Index, Number

FORMAT: Final = 1
MAX_FILE_BYTES = 2**26
FOLDER = presets.ROOT / "workloads" / "calibrations"

Positive = Annotated[float, Field(gt=0)]


class Datasheet(Stored):
    """Peak rates of the measured GPU. Times are scaled to another accelerator by the ratio of these."""

    name: str
    memory_bandwidth_Bps: Positive
    bf16_flops: Positive
    fp8_flops: Positive | None = None
    fp4_flops: Positive | None = None

    def rate(self, precision: Precision) -> float:
        """Hardware without a format unpacks it and computes in BF16."""
        return {"fp8": self.fp8_flops, "fp4": self.fp4_flops}.get(precision) or self.bf16_flops

    def flops(self, kind: str, precision: OpPrecision) -> float:
        """Attention is counted at the BF16 rate whatever its cache holds."""
        return (precision.startswith("fp8") and kind.endswith("gemm") and self.fp8_flops) or self.bf16_flops


class Measurement(Stored):
    op: str
    shape: tuple[Index, ...]
    precision: OpPrecision = "bf16"
    # The time of each implementation. Empty if the shape did not fit in memory.
    time_ns: dict[str, Positive]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.op not in DIMENSIONS:
            raise KeyProblem("op", f"'{self.op}' is not an op; {suggest(self.op, DIMENSIONS)}")
        if len(self.shape) != len(DIMENSIONS[self.op]):
            raise KeyProblem("shape", f"must list {', '.join(DIMENSIONS[self.op])}")
        for name, size in self.key.sizes.items():
            if not size and name not in ("shared_width", "experts_read"):
                raise KeyProblem("shape", f"`{name}` must be at least 1")
        return self

    @property
    def key(self) -> Op:
        return Op(self.op, self.shape, self.precision)


class Load(Stored):
    """A whole step that ran for long enough to reach the GPU's power limit, beside the sums over its ops."""

    kernels: KernelSet
    time_ns: Positive
    # The sum of its ops' times when each is timed alone.
    alone_ns: Positive
    # The time that its FLOPs take at the datasheet's rates.
    arithmetic_ns: Number


class StepCheck(Stored):
    """A whole step that was timed but not fitted."""

    model: str
    tp: Count = 1
    ep: Count = 1
    precision: Precision = "bf16"
    cache: Precision = "bf16"
    kernels: KernelSet = "fused"
    layers: Count
    decode_requests: int = 0
    decode_context: int = 0
    new_tokens: Count = 1
    chunks: tuple[tuple[int, int], ...] = ()
    time_ns: Positive
    # Whether it played no part in choosing the form of the fit either.
    blind: bool = False


class KernelFit(Stored):
    """One engine's kernel for one kind of op, as the costs of the terms in `operators/terms.py`."""

    op: str
    number_format: str
    # None where the table named no framework.
    engine: str | None = None
    # An expert kernel that runs only on the rows of a dispatch.
    dispatched: bool = False
    costs_ns: dict[Term, Annotated[float, Field(gt=0, le=1e9)]]
    overlap: float = Field(ge=0.5, le=16)
    largest: tuple[Count, ...]
    shapes: Count
    # On shapes that were left out of the fit in turn.
    median_error: Number | None = None
    p90_error: Number | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, value, known in (("op", self.op, SHAPES), ("number_format", self.number_format, FORMATS)):
            if value not in known:
                raise KeyProblem(key, f"'{value}' is not a choice; {suggest(value, known)}")
        if len(self.largest) != len(SHAPES[self.op]):
            raise KeyProblem("largest", f"must list {', '.join(SHAPES[self.op])}")
        if self.costs_ns.keys() != (terms := amounts(self.op, self.number_format, self.largest).keys()):
            raise KeyProblem("costs_ns", f"must give {', '.join(terms)}")
        return self


class Calibration(Stored):
    """Either `measurements` of our own kernels, or `fits` to tables with a `base` for the ops that those lack."""

    format: Literal[1]
    gpu: str
    datasheet: Datasheet
    software: dict[str, str] = Field(default_factory=dict)
    # The first kernel set that has each implementation.
    implementations: dict[str, KernelSet] = Field(default_factory=dict)
    measurements: tuple[Measurement, ...] = ()
    loads: tuple[Load, ...] = ()
    steps: tuple[StepCheck, ...] = ()
    # Seconds spent measuring, over every run that resumed this calibration.
    elapsed_s: Number = 0
    # Whose tables they were.
    credit: str | None = None
    # The name of a shipped calibration.
    base: str | None = None
    fits: tuple[KernelFit, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fits and self.measurements:
            raise KeyProblem("fits", "a calibration has `measurements` or `fits`; keep one")
        if self.fits and self.base not in shipped_names():
            raise KeyProblem("base", f"must name a shipped calibration; {suggest(self.base or '', shipped_names())}")
        for number, measurement in enumerate(self.measurements):
            if unknown := measurement.time_ns.keys() - self.implementations.keys():
                raise KeyProblem(f"measurements.{number}.time_ns", f"'{min(unknown)}' is not in `implementations`")
        return self


def _read(path: Path) -> Calibration:
    data = read_stored(path, MAX_FILE_BYTES, FORMAT, "a file from `fabricsim calibrate`")
    if not data.keys() & {"measurements", "fits"}:
        raise InputError(f"{path}: not a calibration; give a file from `fabricsim calibrate`")
    return validate(Calibration, Document(str(path), data))


def shipped_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.json"))


@cache
def shipped(name: str) -> Calibration:
    """Our own files need none of the care, or the time, that a user's take."""
    return Calibration.model_validate(json.loads((FOLDER / f"{name}.json").read_bytes()))


def load_calibration(source: str | Path) -> Calibration:
    """`source` is a path, or the name of a shipped calibration."""
    if is_file(path := Path(source).expanduser()):
        return _read(path)
    if str(source) not in shipped_names():
        raise InputError(f"no file or calibration is named '{source}'; {suggest(source, shipped_names())}")
    return shipped(str(source))


def save_calibration(calibration: Calibration, path: Path) -> None:
    """One measurement to a line, so that people can read a calibration and compare two."""
    entries = []
    data = calibration.model_dump(mode="json", exclude_defaults=True)
    if not calibration.fits:
        data.setdefault("measurements", [])
    for key, value in data.items():
        rows = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "]" if isinstance(value, list) else json.dumps(value)
        entries.append(f'\n "{key}": {rows}')
    write_atomically(path, "{" + ",".join(entries) + "}\n")
