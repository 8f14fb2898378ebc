"""Results that show themselves in a terminal, in Jupyter and in a folder.

Tables, plots and HTML are imported on use, since they cost more than a short run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from fabricsim.files.held import inputs_noted
from fabricsim.files.paths import home_expanded
from fabricsim.interruption import partial_result
from fabricsim.report.files import as_csv, as_json, as_parquet
from fabricsim.report.folder import PARTIAL, REPORT, RESULT, TIMELINE, holds_whole_result, save_folder
from fabricsim.results import comparison, result
from fabricsim.results.header import stored_fields
from fabricsim.results.mix import jobs_of
from fabricsim.spec.errors import InputError, suggest

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from fabricsim.report.tables import Table

Arguments = ParamSpec("Arguments")
Shown = TypeVar("Shown", bound="View")


class View(ABC):
    # The files that it was made from. A slot, since `vars` of a view are the fields of its result.
    __slots__ = ("_inputs",)
    _inputs: set[Path]

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""

    @abstractmethod
    def figures(self) -> "list[go.Figure]":
        """Every figure of the report."""

    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _summary(self) -> tuple[list["Table"], list[str]]:
        """Tables and warnings."""

    def _csv_files(self) -> dict[str, result.Columns]:
        return {}

    def _other_files(self) -> dict[str, str]:
        return {}

    def _restore_tables(self, tables: dict[str, result.Columns]) -> None:  # noqa: B027
        """Reattach the saved tables that the JSON does not hold."""

    def plot(self) -> "go.Figure":
        """The main figure."""
        return self.figures()[0]

    def save(self, folder: str | Path) -> Path:
        """Write result.json, report.html, the tables, and for runs timeline.json. Returns the report's path.

        An earlier result in the folder is replaced whole. Any other file in the way raises InputError.
        """
        from fabricsim.report.html import page

        folder, data, tables = home_expanded(folder), self.to_dict(), self._csv_files()
        is_partial = bool(data.get("partial"))
        if is_partial and holds_whole_result(folder):
            folder /= PARTIAL
        texts = {RESULT: as_json(data) + "\n", REPORT: page(self._title(), *self._summary(), self.figures())}
        files = {name: text.encode() for name, text in (texts | self._other_files()).items()}
        for name, columns in tables.items():
            files |= {f"{name}.csv": as_csv(columns).encode(), f"{name}.parquet": as_parquet(columns)}
        save_folder(folder, files, list(tables), is_partial, getattr(self, "_inputs", ()))
        return folder / REPORT

    def __repr__(self) -> str:
        from fabricsim.report.terminal import as_text

        return as_text(*self._summary())

    def _repr_html_(self) -> str:
        from fabricsim.report.html import as_html

        return as_html(*self._summary())


def remembering_inputs(call: Callable[Arguments, Shown]) -> Callable[Arguments, Shown]:
    """So that saving the result never replaces one of them."""

    @wraps(call)
    def remembering(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Shown:
        def remember(view: Shown) -> Shown:
            view._inputs = inputs
            return view

        with inputs_noted() as inputs, partial_result(remember):
            return remember(call(*args, **kwargs))

    return remembering


class _RunsView(View):
    @abstractmethod
    def _runs(self) -> Sequence[result.Result]: ...

    def figures(self) -> "list[go.Figure]":
        from fabricsim.report.figures import run_figures

        return [draw() for draw in run_figures(self._runs()).values()]

    def plot(self, name: str = "breakdown") -> "go.Figure":
        """breakdown, ttft, tpot, itl, latency, collectives, messages, sizes, goodput, utilisation or links.

        A mix also has slowdown, and each job's figures under names such as `chat.itl`.
        """
        from fabricsim.report.figures import run_figures

        figures = run_figures(self._runs())
        if name not in figures:
            raise InputError(f"this result has no figure '{name}'; {suggest(name, figures)}")
        return figures[name]()

    def _other_files(self) -> dict[str, str]:
        from fabricsim.report.timeline import as_trace_events

        return {TIMELINE: as_trace_events(self._runs())}

    def _title(self) -> str:
        return f"{self._runs()[0].workload} on {', '.join(run.topology for run in self._runs())}"


class Result(result.Result, _RunsView):
    """One run: `time_s`, `breakdown_s`, `network`, `warnings`, and `table(name)` for the details."""

    @property
    def jobs(self) -> "dict[str, Result]":
        """Of a mix: each job's own result, by its name."""
        return jobs_of(self)

    def cost(self, price: float | None = None, watts: float | None = None) -> dict[str, float | None]:
        """Cost and kWh per million output tokens, from the price of a GPU-hour and the power per GPU in use."""
        from fabricsim.results.frontier import token_costs

        if "jobs" in self.sections:
            raise InputError(f"{self.workload} is a mix; ask one of its jobs, as in `.jobs[NAME].cost(...)`")
        if "serving" not in self.sections:
            raise InputError(f"{self.workload} makes no tokens; costs need a workload of `kind: serving`")
        return token_costs(self.sections["serving"]["output_tokens_per_s"] / self.sections["ranks"], price, watts)

    def _runs(self) -> Sequence[result.Result]:
        return [self]

    def _summary(self) -> tuple[list["Table"], list[str]]:
        from fabricsim.report.tables import run_tables

        return run_tables([self]), self.warnings

    def _csv_files(self) -> dict[str, result.Columns]:
        return self.tables

    def _restore_tables(self, tables: dict[str, result.Columns]) -> None:
        self.tables.update(tables)


class Comparison(comparison.Comparison, _RunsView):
    """One workload on several topologies: `runs` in the order given, their `ratios` and `differences`."""

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        runs = [Result.from_dict(run) for run in data["runs"]]
        return cls(**stored_fields(cls, data, runs=runs))

    def _runs(self) -> Sequence[result.Result]:
        return self.runs

    def _summary(self) -> tuple[list["Table"], list[str]]:
        from fabricsim.report.tables import comparison_tables, comparison_warnings

        return comparison_tables(self), comparison_warnings(self)

    def _csv_files(self) -> dict[str, result.Columns]:
        runs = enumerate(self.runs, start=1)
        return {f"run-{number}/{name}": columns for number, run in runs for name, columns in run.tables.items()}

    def _restore_tables(self, tables: dict[str, result.Columns]) -> None:
        for path, columns in tables.items():
            number, _, name = path.removeprefix("run-").partition("/")
            self.runs[int(number) - 1].tables[name] = columns
