"""Plans on disk. docs/plans.md describes the format."""

import hashlib

import msgspec

from hpu_tp.plans.documents import Document
from hpu_tp.plans.plan import VERSION, Plan

MAX_BYTES = 8 * 2**20

_PLANS = Document(Plan, "plan", "hpu-tp tune", VERSION, MAX_BYTES)
load_plan, save_plan = _PLANS.load, _PLANS.save


def digest(content: object) -> str:
    """Equal for plans that differ only in spacing, encoding or order."""
    return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()[:12]
