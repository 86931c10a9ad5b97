"""The demo's table."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from hpu_tp.checks.demo import DemoResult, VariantResult

_SOURCES = {
    "gaudi": "Launches were counted by the installed Gaudi bridge.",
    "emulator": "Launches were counted on the emulator, not on a Gaudi.",
}


def render(result: DemoResult) -> Group:
    layout = f"TP {result.tp}" + (" with expert parallelism" if result.expert_parallel else "")
    title = f"MiniMax-M2 ({result.model or 'narrow, random weights'}): {result.layers} layers, {layout}, {result.dtype}"
    table = Table(box=box.SIMPLE_HEAD, padding=0)
    table.add_column("Variant", no_wrap=True)
    table.add_column("q/k norm", no_wrap=True)
    for heading in ("Launches", "Fewer by", "Collectives", "Max error", "Tokens", "Check"):
        table.add_column(heading, justify="right")
    fork = result.variants["fork"].launches_per_step
    for name, variant in result.variants.items():
        table.add_row(name, variant.qk_norm, *_launches(variant, fork), *_answers(variant))
    return Group(Text(title, style="bold"), table, *map(Text, _notes(result)), _verdict(result))


def _launches(variant: VariantResult, fork: int | None) -> tuple[str, str, str]:
    launches, collectives = variant.launches_per_step, str(variant.collectives_per_step)
    if not launches or not fork:
        return "-", "-", collectives
    return str(launches), "-" if launches == fork else f"{fork / launches:.2f}x", collectives


def _answers(variant: VariantResult) -> tuple[str, str, Text]:
    check = Text("ok", style="green") if variant.ok else Text("FAILED", style="bold red")
    return f"{variant.max_abs_error:.1e}", "equal" if variant.tokens_equal else "differ", check


def _notes(result: DemoResult) -> list[str]:
    if result.variants["fork"].launches_per_step is not None:
        source = _SOURCES[result.backend] + (" Steps replay HPU graphs." if result.graphs else " Steps use no graph.")
    elif result.backend == "gloo":
        source = "This ran on plain gloo with no bridge, so there are no launches to count."
    else:
        source = "The bridge is in compile mode, so there are no launches to count."
    notes = [
        f"Counts are for one decode step. Answers are compared with {result.reference}.",
        source,
        "fork makes vllm-fork's calls, and unguarded deletes their graph breaks, as its PR 2228 does.",
        "The others are a mode of hpu_tp and a q/k norm. safe_adaptive is the default.",
    ]
    if result.replicated_bytes_per_rank:
        extra = result.replicated_bytes_per_rank / 2**20
        notes.append(f"The replicated and adaptive norms take {extra:,.1f} MiB more on each rank.")
    if result.dtype != "float32":
        worst = max(variant.relative_rms_error for variant in result.variants.values())
        notes.append(f"Rounding can change tokens, so the check is on the RMS error: {worst:.1%} at most.")
    return notes


def _verdict(result: DemoResult) -> Text:
    if result.failures:
        return Text(f"The answers differ from {result.reference} in: {', '.join(result.failures)}.", style="bold red")
    return Text(f"The answers of every variant match {result.reference}.", style="bold green")
