"""What the doctor says of one thing that it found."""

from typing import Literal

import msgspec


class Remark(msgspec.Struct, frozen=True):
    severity: Literal["problem", "note"]
    rule: str
    reason: str
    remedy: str
