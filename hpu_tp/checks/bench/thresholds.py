"""The two size thresholds, for the cost model's default inputs or for a probe's."""

from hpu_tp.analysis import costs
from hpu_tp.checks.bench.results import Figure, Spread, Table
from hpu_tp.checks.bench.session import Session

_WEIGHTS = {"FP8": costs.FP8, "bf16": costs.BF16}


def thresholds(session: Session) -> Figure:
    probe = session.probe
    measured = costs.measured_rates(probe.costs) if probe else {}
    rates, tp = costs.Rates(**measured), max(2, probe.world_size) if probe else costs.DEFAULT_TP
    tokens = {
        f"TP {size}": {
            f"{mode}, {weights}": Spread.of([costs.qk_norm_tokens(rates, size, weight_bytes, mode == "safe")])
            for mode in ("safe", "auto")
            for weights, weight_bytes in _WEIGHTS.items()
        }
        for size in sorted({2, 4, 8, tp})
    }
    inputs = ", ".join(
        f"{name} {value:g} ({'probe' if name in measured else 'default'})" for name, value in rates._asdict().items()
    )
    notes = [
        f"Inputs: {inputs}.",
        f"For mode safe, FP8 weights and TP {tp}, set the same values on every rank:",
        f"export HPU_TP_ISOLATE_BYTES={costs.isolate_bytes(rates)} "
        f"HPU_TP_QK_NORM_TOKENS={costs.qk_norm_tokens(rates, tp)}",
    ]
    if probe and probe.emulated:
        notes.insert(0, "This probe ran on the emulator, so these values are not for a Gaudi.")
    return Figure([Table("HPU_TP_QK_NORM_TOKENS by mode and weights", "estimated", tokens)], notes=notes)
