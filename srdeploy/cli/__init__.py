"""The command line. Each command parses options, calls one function and prints."""

from collections.abc import Sequence
from importlib import import_module

import typer

from srdeploy.cli.common import err, reporting
from srdeploy.errors import QualityError, SrdeployError

COMMANDS = [
    "deploy",
    "export",
    "build_engine",
    "validate",
    "bench",
    "upscale",
    "evaluate",
    "bundle",
    "train",
    "models",
    "data",
    "doctor",
]
"""Each is a function in the module of the same name, whose heavy imports are inside it."""


def main(arguments: Sequence[str] | None = None) -> None:
    app = typer.Typer(
        help="Take a super-resolution network from PyTorch to a fast engine of proven quality.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(lambda: None)
    for name in COMMANDS:
        app.command()(getattr(import_module(f"{__name__}.{name}"), name))
    try:
        with reporting():
            app(arguments, prog_name="srdeploy")
    except SrdeployError as error:
        err.print(f"Error: {error}", soft_wrap=True)
        raise SystemExit(1 if isinstance(error, QualityError) else 2) from None
