"""hpu-tp verify"""

import os
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from hpu_tp.cli import workloads as shared
from hpu_tp.cli.outputs import check_outputs, write
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.plans.plan_file import load_plan
from hpu_tp.settings import Mode, given_values

if TYPE_CHECKING:
    from hpu_tp.checks.verify.verifier import Verifier

_SOAK_LAYERS = 2


class Candidate(str, Enum):
    safe = "safe"
    auto = "auto"


@shared.with_choice_options
def verify(
    mode: Annotated[
        Candidate | None, typer.Option(case_sensitive=False, help="The mode to check. Default: HPU_TP_MODE, or both.")
    ] = None,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="The plan to check. Default: HPU_TP_PLAN.")] = None,
    repeats: Annotated[int, typer.Option(metavar="N", help="Runs of each mode.")] = 3,
    soak: Annotated[
        int | None, typer.Option(metavar="STEPS", help="Run this many steps, by default of 2 layers, and watch memory.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the checks here, as JUnit.")] = None,
    **options: Any,
) -> None:
    """Check that a mode or a plan gives the same answers as mode off, and does not hang."""
    from hpu_tp.reports.verify import junit_xml, render_checks, title

    check_outputs({"--junit": junit}, [plan, os.environ.get("HPU_TP_PLAN"), *shared.files_of(options)])
    _note_unfinished(junit, "it was interrupted")  # Last night's file must not pass for tonight's.
    try:
        shared.check_count("--repeats", repeats)
        shared.check_count("--soak", soak)
        verifier = _check(shared.Choice(**options), *_candidate(mode, plan), repeats, soak)
    except HpuTpError as error:
        _note_unfinished(junit, str(error))
        raise
    Console().print(render_checks(verifier), soft_wrap=True)
    if junit:
        write(junit, junit_xml(title(verifier), verifier.checks))
    if not verifier.ok:
        raise typer.Exit(1)
    print("Every check passed.")


def _candidate(mode: Candidate | None, plan: Path | None) -> tuple[Mode | None, Path | None]:
    """The mode is None if the user chose none."""
    given = given_values()
    if plan and mode is Candidate.safe:
        raise InputError("a plan is for mode auto: drop --mode safe, or --plan")
    chosen = mode.value if mode else "auto" if plan else given.get("mode")
    if chosen == "safe":
        return "safe", None
    plan = plan or (Path(given["plan"]) if "plan" in given else None)
    return "auto" if chosen == "auto" or plan else None, plan


def _check(choice: shared.Choice, chosen: Mode | None, plan: Path | None, repeats: int, soak: int | None) -> "Verifier":
    if soak and not (choice.is_built_in or choice.vllm):
        raise InputError("--soak is for the built-in workload and --vllm: use --repeats for a command")
    if soak and choice.is_built_in and not (choice.layers or choice.model or plan):
        choice = replace(choice, layers=_SOAK_LAYERS)
    modes: list[Mode] = [chosen] if chosen else ["auto"] if soak else ["safe", "auto"]
    with choice.verifier(modes[-1], usual_norm=load_plan(plan).stack.qk_norm if plan else None) as verifier:
        for mode in modes if verifier.can_judge else ():
            if soak:
                verifier.check_soak(mode, plan, soak, demanded=bool(chosen))
            else:
                verifier.check_mode(mode, plan, repeats, demanded=bool(chosen))
    return verifier


def _note_unfinished(junit: Path | None, reason: str) -> None:
    from hpu_tp.checks.verify.workload import Check
    from hpu_tp.reports.verify import junit_xml

    if junit:
        write(junit, junit_xml("hpu-tp verify", [Check("verify runs to its end", False, reason)]))
