"""Every HPU_TP_* variable, typed, in one place."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from hpu_tp.errors import InputError

PREFIX = "HPU_TP_"
_A_YEAR = 365 * 24 * 3600
# For a Service named hpu-tp or hpu-tp-anything, Kubernetes gives every pod of the namespace such variables.
_OF_A_SERVICE = re.compile(r".*_(SERVICE_HOST|PORT)(_.*)?")
_UNSET: Any = ""  # For a default that depends on another setting.

Mode = Literal["off", "safe", "auto"]
QkNorm = Literal["split", "fused", "replicated", "adaptive"]
Experts = Literal["listed", "stacked", "trial"]
BroadcastRoute = Literal["auto", "device", "gloo", "queue"]
Wire = Literal["native", "bf16"]
Count = Annotated[int, Meta(ge=0, description="a whole number, 0 or more")]
Seconds = Annotated[float, Meta(gt=0, le=_A_YEAR, description="a number of seconds above 0")]
Switch = Annotated[bool, Meta(description="1 or 0")]
PathText = Annotated[str, Meta(description="a path")]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The field `qk_norm` is the variable HPU_TP_QK_NORM, and so on. docs/settings.md describes each."""

    mode: Mode = _UNSET
    plan: PathText | None = None
    strict: Switch = False
    qk_norm: QkNorm = _UNSET
    # By analysis/costs.py, these two pay in every mode and with any weights.
    qk_norm_tokens: Count = 2048
    isolate_bytes: Count = 64 * 2**20
    experts: Experts | None = None  # The default follows the mode in force, which a plan can change.
    replay_audit: Annotated[int, Meta(ge=1, description="a whole number, 1 or more")] = 256
    broadcast: BroadcastRoute | None = None
    broadcast_timeout: Seconds = 1800.0
    wire: Wire = "native"
    chunk_bytes: Count = 4 * 2**20
    bucket_bytes: Count = 16 * 2**20
    probe: PathText | None = None
    trace: PathText | None = None
    watchdog: Seconds | None = None
    start_timeout: Seconds = 120.0

    def __post_init__(self) -> None:
        force_setattr(self, "mode", self.mode or ("auto" if self.plan else "safe"))
        force_setattr(self, "qk_norm", self.qk_norm or ("split" if self.mode == "off" else "adaptive"))
        for name, kind in (("mode", Mode), ("qk_norm", QkNorm), ("wire", Wire)):
            if getattr(self, name) not in get_args(kind):
                raise InputError(f"{name}={getattr(self, name)!r} is not valid: use {_valid_values(kind)}")
        for name, choices in (("experts", Experts), ("broadcast", BroadcastRoute)):
            if getattr(self, name) not in (None, *get_args(choices)):
                raise InputError(f"{name}={getattr(self, name)!r} is not valid: use {_valid_values(choices)}")

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ) -> "Settings":
        return cls(**given_values(environ))


def is_setting(variable: str) -> bool:
    """Whether it is one of ours, or so near to one that it must be mistyped. Others may use the prefix too."""
    name = variable.strip().upper()
    return name.startswith(PREFIX) and not _OF_A_SERVICE.fullmatch(name) and _nearest_variable(name) is not None


def given_values(environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """The typed values that the user set, by field name. A blank variable counts as unset."""
    kinds = {field.name: field.type for field in msgspec.structs.fields(Settings)}
    values: dict[str, Any] = {}
    for variable, text in environ.items():
        name = variable.strip().upper()
        if not is_setting(name):
            continue
        field = name.removeprefix(PREFIX).lower()
        if field not in kinds:
            raise InputError(
                f"{name} is not a setting of hpu_tp. Did you mean {_nearest_variable(name)}? "
                f"The settings are {', '.join(PREFIX + known.upper() for known in kinds)}."
            )
        if text.strip():
            value = _parse(name, text.strip(), kinds[field])
            if values.setdefault(field, value) != value:
                raise InputError(f"{name} is set twice, in different spellings and to different values: unset one")
    return values


def _parse(name: str, text: str, kind: Any) -> Any:
    if PathText in get_args(kind):
        return os.path.expanduser(text)  # noqa: PTH111  (Path.expanduser raises on an unknown user)
    try:
        return msgspec.convert(text.lower(), kind, strict=False)
    except msgspec.ValidationError:
        raise InputError(f"{name}={text!r} is not valid: use {_valid_values(kind)}") from None


def _valid_values(kind: Any) -> str:
    first, *rest = get_args(kind)
    if isinstance(first, str):
        return "one of " + ", ".join((first, *rest))
    return str(rest[0].description) if isinstance(rest[0], Meta) else _valid_values(first)


def _nearest_variable(name: str) -> str | None:
    """The prefix is left out, since it would make all names look alike."""
    matches = difflib.get_close_matches(name.removeprefix(PREFIX).lower(), Settings.__struct_fields__, n=1, cutoff=0.7)
    return PREFIX + matches[0].upper() if matches else None
