"""The form of what the doctor reports."""

from typing import Literal

import msgspec


class Remark(msgspec.Struct, frozen=True):
    severity: Literal["problem", "note"]
    rule: str
    reason: str
    remedy: str
