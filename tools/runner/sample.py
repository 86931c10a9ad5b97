"""Writes a small model with random weights and a tokenizer, to try vLLM with. It runs at TP 1, 2, 4 and 8."""

import argparse
import tempfile
from pathlib import Path

from tools.runner.checkpoints import END_OF_SEQUENCE, FAMILIES, LAYERS, TinyCheckpoint, TinyModel


def layer_count(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= 128):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of layers: use 1 to 128")
    return int(text)


def _family(text: str) -> str:
    letters = "".join(filter(str.isalnum, text)).lower()
    return next((name for name in FAMILIES if name.lower() == letters), text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="scripts/sample-model", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a new or empty folder")
    add("--family", type=_family, choices=FAMILIES, default="MiniMaxM2", help="MiniMaxM2 by default")
    add("--layers", type=layer_count, default=LAYERS, metavar="N", help=f"{LAYERS} by default; MiniMax-M2 has 62")
    add(
        "--fp8", choices=["block", "channel"], help="quantize attention and experts; above TP 2, use expert parallelism"
    )
    arguments = parser.parse_args(argv)
    folder, family, layers = arguments.folder.expanduser(), arguments.family, arguments.layers
    # vLLM refuses to start unless one whole context fits the emulated device's cache.
    context = ("max_position_embeddings", 1024 if layers <= 16 else 128)
    config = context, ("eos_token_id", END_OF_SEQUENCE)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            parser.error(f"{folder} is not empty: name a new folder")
        tempfile.TemporaryFile(dir=folder).close()
        TinyCheckpoint(TinyModel(family, layers, kv_heads=8, fp8=arguments.fp8, config=config), folder)
    except OSError as error:
        parser.error(f"cannot write into {folder} ({error.strerror}): name another folder")
    print(f"Wrote a random {family} with {layers} layers to {folder}. Its text is noise.")


if __name__ == "__main__":
    main()
