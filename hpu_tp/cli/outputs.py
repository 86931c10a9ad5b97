"""The files that commands write: checked before any work is done, and written after it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from hpu_tp.errors import InputError


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
    """`outputs` is by option. None may be one of the `inputs`, or another output."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for option, path in outputs.items():
        if path is None:
            continue
        try:
            path.stat()
            writable = os.access(path, os.W_OK)
        except FileNotFoundError:
            writable = os.access(path.parent, os.W_OK)
        except OSError as error:
            raise InputError(f"cannot write {path} ({error.strerror}): give {option} another file") from None
        if path.is_dir() or not path.parent.is_dir() or not writable:
            raise InputError(f"cannot write {path}: give {option} a file in a writable folder that exists")
        if os.path.realpath(path) in taken:
            raise InputError(f"{option} would overwrite {path}, which this command also uses: give it another file")
        taken.add(os.path.realpath(path))


def checkpoint_files(model: Path | None) -> list[Path]:
    return [model / "config.json", *model.glob("*.safetensors*")] if model else []


def check_replaceable(option: str, path: Path) -> None:
    """For a file that is replaced whole, which would destroy a device or a pipe."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not an ordinary file: give {option} one that is")
    if not os.access(path.resolve().parent, os.W_OK):
        raise InputError(f"cannot write {path}: give {option} a file in a writable folder that exists")


def write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): free some space, or choose another file") from None


def write_json(path: Path, content: object) -> None:
    write(path, msgspec.json.format(msgspec.json.encode(content)) + b"\n")
