"""The `fabricsim` command. Each command imports what it needs when it runs, to keep `--help` quick."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer

import fabricsim
from fabricsim.cli import availability, collectives, conversion, gpu, look, measured, schema, simulate, studies, traces
from fabricsim.spec.errors import InputError, InstallationError, SimulationError

_MODULES = look, simulate, collectives, studies, availability, gpu, traces, conversion, measured, schema
_COMMANDS: dict[str, Any] = {name: command for module in _MODULES for name, command in module.COMMANDS.items()}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fabricsim {fabricsim.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the release.", callback=_print_version)] = False,
) -> None:
    pass


def _app_of(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        help="Simulate scale-up GPU clusters: Ethernet against NVLink. Start with `fabricsim list`.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in names:
        app.command(name)(_COMMANDS[name])
    return app


app = _app_of(_COMMANDS)


def _prepare_process() -> None:
    """Settings for the whole process, which only the command may make, and never a program that imports us."""
    # Imports make many objects and little garbage, and at exit none of it need be collected.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # OpenBLAS's threads spin while numpy loads, and our matrices are too small for them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Pydantic would read the entry points of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A Windows pipe has no character for a table's rule.
        sys.stdout.reconfigure(errors="replace")


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 done; 1 the core cannot run here; 2 bad input; 3 the simulated system stalled or failed."""
    if arguments is None:
        _prepare_process()
    # Typer would prepare every command in order to run one.
    named = _COMMANDS.keys() & (sys.argv[1:] if arguments is None else arguments)[:1]
    log, progress = logging.getLogger("fabricsim"), logging.StreamHandler(sys.stderr)
    log.addHandler(progress)
    log.setLevel(logging.INFO)
    try:
        _app_of(named or _COMMANDS)(arguments, prog_name="fabricsim")
    except (InputError, InstallationError, SimulationError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 3 if isinstance(error, SimulationError) else 1)
    finally:
        log.removeHandler(progress)
