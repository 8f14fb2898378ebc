"""`import` and `export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fabricsim.cli.common import JsonOption, deliver


def import_(
    files: Annotated[
        list[Path], typer.Argument(help="PyTorch, Nsight or rocprof profiles, Chakra traces, or folders.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="TRACE", help="The trace to write.")],
    dtype: Annotated[str | None, typer.Option(metavar="bf16", help="Type of collectives that record none.")] = None,
    size: Annotated[
        list[str] | None, typer.Option(metavar="[OP=]SIZE", help="Size of collectives that record none. Repeatable.")
    ] = None,
    ranks: Annotated[int | None, typer.Option(metavar="N", help="Ranks of the job, if it is not recorded.")] = None,
    group_size: Annotated[int | None, typer.Option(metavar="N", help="Ranks of groups that are not recorded.")] = None,
    experts: Annotated[
        str | None,
        typer.Option(
            metavar="TOKENS,TOP_K,COUNT",
            help="Routing of the experts' dispatch and combine; add ,GROUPS,TOP_GROUPS if it is limited.",
        ),
    ] = None,
    kernel: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=OP", help="Kernels whose names hold NAME are this collective, or compute. Repeatable."
        ),
    ] = None,
    launches: Annotated[
        int | None, typer.Option(metavar="1|2", help="Launches that each low-latency dispatch or combine takes.")
    ] = None,
    host_gaps: Annotated[bool, typer.Option(help="Keep the time that the GPU waited for the host.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Convert profiler or Chakra traces to a trace that any topology can replay."""
    from fabricsim.api.traces import import_trace

    sizes: dict[Any, str] = {op.strip() or None: text for op, _, text in (each.rpartition("=") for each in size or [])}
    options: dict[str, Any] = {"dtype": dtype, "ranks": ranks, "group_size": group_size, "host_gaps": host_gaps}
    options |= {"kernels": dict(each.rpartition("=")[::2] for each in kernel or []), "launches": launches}
    deliver(lambda: import_trace(files, output, size=sizes, experts=experts, **options), None, as_json)


def export(
    trace: Annotated[str, typer.Argument(help="A trace file, or a replay workload's preset or file.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    encoding: Annotated[str, typer.Option(metavar="et|json", help="Chakra's protobuf, or its JSON.")] = "et",
    as_json: JsonOption = False,
) -> None:
    """Write a trace as Chakra files, one per rank, for ASTRA-sim."""
    from fabricsim.api.traces import export_trace
    from fabricsim.report import files

    done = export_trace(trace, output, encoding=encoding)
    if as_json:
        print(files.as_json(done.to_dict()))
    else:
        print(f"{done.files[0]}: the first of {len(done.files)} files")
        for warning in done.warnings:
            print(f"warning: {warning}")


COMMANDS = {"import": import_, "export": export}
