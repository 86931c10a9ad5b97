"""Files that hold one versioned JSON object: plans and probes."""

import contextlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from hpu_tp.errors import InputError

Content = TypeVar("Content")


@dataclass(frozen=True)
class Document(Generic[Content]):
    """`noun` names the file in messages and in its `format` field. `command` is the one that writes it.

    `content` must be able to hold every version up to `version`.
    """

    content: type[Content]
    noun: str
    command: str
    version: int
    max_bytes: int

    def load(self, path: str | Path) -> Content:
        noun = self.noun
        command = self.command
        remedy = f"copy it again, or write a new one with {command}"
        data = self._read(path)
        if not data.strip():
            raise InputError(f"the {noun} {path} is empty: {remedy}")
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the {noun} {path} is cut short or is not JSON ({error}): {remedy}") from None
        if not isinstance(fields, dict) or fields.get("format") != f"hpu_tp {noun}":
            raise InputError(f"{path} is not an hpu_tp {noun}: give a file that {command} wrote")
        if fields.get("version") not in range(1, self.version + 1):
            raise InputError(
                f"{path} has {noun} format {fields.get('version')!r:.20}, and this hpu_tp reads up to "
                f"{self.version}: upgrade hpu_tp, or run {command} again"
            )
        try:
            content = msgspec.convert(fields, self.content)
            msgspec.json.encode(content)  # JSON can spell half a character, which nothing could print later.
        except (msgspec.ValidationError, UnicodeError) as error:
            raise InputError(f"the {noun} {path} is damaged ({error}): {remedy}") from None
        return content

    def save(self, content: Content, path: Path) -> None:
        replace_file(path, msgspec.json.format(msgspec.json.encode(content)) + b"\n")

    def _read(self, path: str | Path) -> bytes:
        try:
            with Path(path).open("rb") as file:
                data = file.read(self.max_bytes + 1)
        except OSError as error:
            raise InputError(
                f"cannot read the {self.noun} {path} ({error.strerror}): give a file that {self.command} wrote"
            ) from None
        if len(data) > self.max_bytes:
            raise InputError(
                f"{path} is over the limit of {self.max_bytes >> 20} MiB for a {self.noun}: "
                f"give one from {self.command}"
            )
        return data


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one, whenever this process dies."""
    target = path.resolve()  # A link stays a link.
    draft = target.with_name(f".{target.name}.draft")
    try:
        with draft.open("wb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): free some space, or choose another file") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
