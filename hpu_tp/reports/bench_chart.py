"""The bar chart of launches per decode step."""

from importlib.resources import files

import jinja2

from hpu_tp.checks.bench.job import FLOOR, OPERANDS
from hpu_tp.checks.bench.results import Table

_WHERE = {"counted-on-emulator": "Counted on the emulator, not on a Gaudi", "counted-on-Gaudi": "Counted on a Gaudi"}


def chart(launches: Table) -> str:
    """Each bar is the highest count at any TP size."""
    counts = {
        variant: [
            round(max(cell.median for case, cell in row.items() if case.endswith(operands))) for operands in OPERANDS
        ]
        for variant, row in launches.rows.items()
    }
    floor = max(counts.pop(FLOOR))
    sizes = dict.fromkeys(case.partition(",")[0].removeprefix("TP ") for case in launches.rows[FLOOR])
    title, _, workload = launches.title.partition(": ")
    template = files("hpu_tp.reports").joinpath("bench_chart.svg.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    return environment.from_string(template).render(
        title=title,
        workload=f"{workload}, TP {', '.join(sizes)}",
        where=_WHERE[launches.source],
        counts=counts,
        floor=floor,
        most=max(map(max, counts.values())),
    )
