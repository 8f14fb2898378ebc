"""`collective`."""

from typing import Annotated

import typer

from fabricsim.cli.common import (
    AuditOption,
    FidelityOption,
    JobsOption,
    JsonOption,
    OutOption,
    SeedOption,
    SetOption,
    TopologyArgument,
    deliver,
    parse_settings,
)

_OPS = "all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce, send_recv, scatter, gather, "
_ALGORITHMS = "auto, ring, tree, one-shot, two-shot, direct, in-switch, hierarchical; for experts "


def collective(
    topology: TopologyArgument,
    op: Annotated[str, typer.Option(metavar="NAME", help=_OPS + "dispatch or combine.")] = "all_reduce",
    ranks: Annotated[int | None, typer.Option(metavar="N", help="Default: every GPU.")] = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", help="Spread the ranks over this many servers.")] = None,
    sizes: Annotated[
        str | None, typer.Option(metavar="LIST", help="As in nccl-tests: 1KiB,1MiB, or 1KiB..1GiB (default) to double.")
    ] = None,
    library: Annotated[
        str | None, typer.Option(metavar="NAME", help="A preset or file. Default: nccl, or custom for experts.")
    ] = None,
    algorithm: Annotated[
        str, typer.Option(metavar="NAME", help=_ALGORITHMS + "one-sided, two-sided, low-latency, normal.")
    ] = "auto",
    tokens: Annotated[str | None, typer.Option(metavar="LIST", help="Experts: per rank. Default: 1..4096.")] = None,
    hidden: Annotated[int, typer.Option(metavar="N", help="Experts: values in a token.")] = 7168,
    top_k: Annotated[int, typer.Option(metavar="N", help="Experts: how many a token picks.")] = 8,
    experts: Annotated[int, typer.Option(metavar="N", help="Experts: how many there are.")] = 256,
    dtype: Annotated[
        str | None, typer.Option(metavar="bf16|fp8|fp4", help="Experts: default fp8 to dispatch and bf16 to combine.")
    ] = None,
    skew: Annotated[
        float | None, typer.Option(metavar="X", help="Experts: route at random, with this skew. Default: evenly.")
    ] = None,
    settings: SetOption = None,
    fidelity: FidelityOption = None,
    audit: AuditOption = False,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time one collective at several sizes, as nccl-tests does."""
    from fabricsim.api import collectives

    changes = parse_settings(settings)
    deliver(
        lambda: collectives.collective(
            topology,
            op=op,
            ranks=ranks,
            nodes=nodes,
            sizes=sizes,
            library=library,
            algorithm=algorithm,
            tokens=tokens,
            hidden=hidden,
            top_k=top_k,
            experts=experts,
            dtype=dtype,
            skew=skew,
            set=changes,
            fidelity=fidelity,
            seed=seed,
            audit=audit,
            jobs=jobs,
        ),
        out,
        as_json,
        ["collective"],
    )


COMMANDS = {"collective": collective}
