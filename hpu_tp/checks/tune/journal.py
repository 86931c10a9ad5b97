"""The runs of an unfinished `tune`, one line each, in a file beside the plan."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hpu_tp.errors import InputError
from hpu_tp.plans.search import Relaxed


class _Entry(msgspec.Struct):
    """`relaxed` has a 1 or a 0 for each site."""

    search: str
    relaxed: str
    failure: str | None


def journal_of(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.progress")


class Journal:
    """`earlier` holds the runs that a search with the same `identity` has already made."""

    def __init__(self, plan: Path, identity: str, sites: Sequence[str]) -> None:
        self._path, self._identity, self._sites = journal_of(plan), identity, sites
        self.earlier: list[tuple[Relaxed, str | None]] = []
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # A line that was cut short.
                entry = msgspec.json.decode(line, type=_Entry)
                if entry.search == identity and len(entry.relaxed) == len(sites):
                    relaxed = frozenset(site for site, flag in zip(sites, entry.relaxed, strict=True) if flag == "1")
                    self.earlier.append((relaxed, entry.failure))

    def append(self, relaxed: Relaxed, failure: str | None) -> None:
        entry = _Entry(self._identity, "".join(str(int(site in relaxed)) for site in self._sites), failure)
        try:
            with self._path.open("ab") as file:
                file.write(b"\n" + msgspec.json.encode(entry))  # The newline comes first, to end any half line.
        except OSError as error:
            raise InputError(f"cannot write {self._path} ({error.strerror}): choose another --plan") from None

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
