"""Assembles the commands and turns errors into exit statuses."""

import importlib
import pkgutil
import sys

import typer

import hpu_tp.cli
from hpu_tp.errors import HpuTpError, InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _describe() -> None:
    """Fewer graph launches in tensor-parallel inference on Intel Gaudi."""


for _found in pkgutil.iter_modules(hpu_tp.cli.__path__):
    if _found.name != "app":
        _module = importlib.import_module(f"hpu_tp.cli.{_found.name}")
        if hasattr(_module, _found.name):
            app.command(context_settings=getattr(_module, "CONTEXT", None))(getattr(_module, _found.name))


def main() -> None:
    try:
        app(prog_name="hpu-tp")
    except HpuTpError as error:
        print(f"hpu-tp: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
