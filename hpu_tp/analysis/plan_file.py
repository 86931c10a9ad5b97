"""Plans on disk: one JSON object. docs/plans.md describes the format."""

import hashlib
import json
import os
from pathlib import Path

import msgspec

from hpu_tp.analysis.plan import FORMAT, VERSION, Plan
from hpu_tp.errors import InputError

MAX_BYTES = 8 * 2**20
_REMEDY = "copy it again, or write a new one with hpu-tp tune"


def load_plan(path: str | Path) -> Plan:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read the plan {path} ({error.strerror}): give a file that hpu-tp tune wrote"
        ) from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a plan: give one from hpu-tp tune")
    if not data.strip():
        raise InputError(f"the plan {path} is empty: {_REMEDY}")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the plan {path} is cut short or is not JSON ({error}): {_REMEDY}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise InputError(f"{path} is not an hpu_tp plan: give a file that hpu-tp tune wrote")
    if fields.get("version") != VERSION:
        raise InputError(
            f"{path} has plan format {fields.get('version')!r:.20}, and this hpu_tp reads {VERSION}: "
            "upgrade hpu_tp, or run hpu-tp tune again"
        )
    try:
        plan = msgspec.convert(fields, Plan)
        digest(plan)  # JSON can spell half a character, which nothing could print later.
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"the plan {path} is damaged ({error}): {_REMEDY}") from None
    return plan


def save_plan(plan: Plan, path: Path) -> None:
    """Readers see the old file or the whole new one, whenever this process dies."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(plan)) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): free some space, or choose another file") from None


def digest(content: object) -> str:
    """Equal for plans that differ only in spacing, encoding or order."""
    return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()[:12]
