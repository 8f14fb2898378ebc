"""`validate`, and the options that say what a measurement leaves out."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fabricsim.cli.common import (
    FidelityOption,
    JobsOption,
    JsonOption,
    OutOption,
    SeedOption,
    SetOption,
    deliver,
    parse_settings,
)
from fabricsim.spec.errors import InputError

if TYPE_CHECKING:
    from fabricsim.api.views import View

TopologyOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="What it ran on. Default: the preset for the system or GPU named.")
]
LibraryOption = Annotated[str | None, typer.Option(metavar="NAME", help="A preset or file. Default: the one named.")]
OpOption = Annotated[str | None, typer.Option(metavar="NAME", help="The operation, where a file does not say.")]
RanksOption = Annotated[int | None, typer.Option(metavar="N", help="The number of ranks, where a file does not say.")]
NodesOption = Annotated[int | None, typer.Option(metavar="N", help="The number of servers, where a file does not say.")]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="OURS=TITLE", help="A table's own title for a column. Repeatable."),
]


def parse_columns(columns: list[str] | None) -> dict[str, str]:
    if odd := next((each for each in columns or [] if not all(each.partition("="))), None):
        raise InputError(f"--column {odd}: write OURS=TITLE, as in --column time_us=latency")
    return parse_settings(columns, "--column")


def validate(
    files: Annotated[
        list[Path], typer.Argument(help="nccl-tests logs, `vllm bench serve` results, or CSV tables of measurements.")
    ],
    topology: TopologyOption = None,
    library: LibraryOption = None,
    op: OpOption = None,
    ranks: RanksOption = None,
    nodes: NodesOption = None,
    held_out: Annotated[str | None, typer.Option(metavar="LIST", help="Rank counts to score apart.")] = None,
    flagged: Annotated[bool, typer.Option("--flagged", help="Also score rows that are marked unreliable.")] = False,
    columns: ColumnOption = None,
    settings: SetOption = None,
    fidelity: FidelityOption = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score the simulator against measurements."""
    from fabricsim.api import validation
    from fabricsim.cli.saving import table_files

    changes, titles = parse_settings(settings), parse_columns(columns)

    def work() -> "View":
        return validation.validate(
            files,
            topology=topology,
            library=library,
            op=op,
            ranks=ranks,
            nodes=nodes,
            held_out=held_out,
            flagged=flagged,
            set=changes,
            fidelity=fidelity,
            seed=seed,
            columns=titles,
            jobs=jobs,
        )

    def table() -> str:
        return "predictions" if validation.kind_of(files[0], titles) == "collectives" else "serving"

    deliver(work, out, as_json, files=lambda: table_files(table()))


COMMANDS = {"validate": validate}
