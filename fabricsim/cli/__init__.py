"""The `fabricsim` command. Each command imports what it needs when it runs, to keep `--help` quick."""

import gc
import io
import logging
import sys
from typing import Annotated

import typer

import fabricsim
from fabricsim.cli import availability, collectives, conversion, gpu, look, measured, schema, simulate, studies, traces
from fabricsim.spec.errors import InputError, InstallationError, SimulationError

app = typer.Typer(
    help="Simulate scale-up GPU clusters: Ethernet against NVLink. Start with `fabricsim list`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for _module in (look, simulate, collectives, studies, availability, gpu, traces, conversion, measured, schema):
    for _name, _command in _module.COMMANDS.items():
        app.command(_name)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fabricsim {fabricsim.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the release.", callback=_print_version)] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 done; 1 the core cannot run here; 2 bad input; 3 the simulated system stalled or failed."""
    if arguments is None:
        # Imports make many objects and little garbage; collecting it less often shortens every run.
        gc.set_threshold(100_000)
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A Windows pipe has no character for a table's rule.
            sys.stdout.reconfigure(errors="replace")
    log, progress = logging.getLogger("fabricsim"), logging.StreamHandler(sys.stderr)
    log.addHandler(progress)
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="fabricsim")
    except (InputError, InstallationError, SimulationError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 3 if isinstance(error, SimulationError) else 1)
    finally:
        log.removeHandler(progress)
