"""What may be done with a break, and how well that is known. The serving path needs this without the rules."""

from typing import Literal

Verdict = Literal["drop", "isolate", "keep"]
Grade = Literal["read", "inferred", "verified"]
CAUTION: dict[Verdict, int] = {"drop": 0, "isolate": 1, "keep": 2}
