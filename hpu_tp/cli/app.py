"""Assembles the commands and turns errors into exit statuses."""

import sys

import typer

from hpu_tp.cli.analyze import analyze
from hpu_tp.cli.bench import bench
from hpu_tp.cli.demo import demo
from hpu_tp.cli.doctor import doctor
from hpu_tp.cli.probe import probe
from hpu_tp.cli.run import run
from hpu_tp.cli.tune import tune
from hpu_tp.cli.verify import verify
from hpu_tp.errors import HpuTpError, InputError

app = typer.Typer(
    help="Less host time in tensor-parallel inference on Intel Gaudi.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo, run, analyze, verify, tune, probe, doctor, bench):
    takes_a_program = command in (run, analyze, verify, tune)  # Options after the program are its own.
    app.command(context_settings={"allow_interspersed_args": not takes_a_program})(command)


def main() -> None:
    try:
        app(prog_name="hpu-tp")
    except HpuTpError as error:
        print(f"hpu-tp: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
