"""Runs a whole model runner with the plugin, on the emulator, and compares its answers with transformers'."""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path

from hpu_tp.errors import InputError
from hpu_tp.launch.scratch import scratch_folder
from tools.runner import inside, model_only
from tools.runner.cases import CASES, MODEL_ONLY_CASES, chosen, run_case, run_model_only
from tools.runner.checkpoints import LAYERS
from tools.runner.engines import EMULATE_VLLM, Rig
from tools.runner.packages import unpacked
from tools.runner.sample import layer_count

_MODES = ["lazy", "compile"]
_FORK = {
    "VLLM_PLUGINS": "hpu_tp",
    "VLLM_USE_V1": "0",
    "VLLM_BUILD": "1.22.0.0",
    "VLLM_CONTIGUOUS_PA": "false",  # It needs a larger cache than ours.
    "VLLM_DELAYED_SAMPLING": "false",  # With it, the log-probabilities are not those of the tokens.
}


def add_release_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkout", type=Path, nargs="?", help="of vllm-gaudi or HabanaAI/vllm-fork; by default the pinned vllm-gaudi")
    add("extension", type=Path, nargs="?", help="of vllm-hpu-extension, which the fork needs")
    add("--vllm", metavar="VERSION", help="the release of vLLM on PyPI that the checkout is for")
    add("--with", dest="wheels", action="append", default=[], metavar="PACKAGE==VERSION", help="another that it needs")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/check-runner", description=__doc__)
    add_release_arguments(parser)
    add = parser.add_argument
    add("--only", type=_case_names, metavar="CASE,...", help=f"from {', '.join(CASES)}")
    add("--mode", choices=_MODES, help="both by default")
    add("--layers", type=layer_count, default=LAYERS, metavar="N")
    add("--model-only", action="store_true", help="run vLLM's own model without an engine, for a vLLM that is too new")
    add("--verbose", action="store_true", help="also print the plugin's status tables, and the log of each crash")
    return parser


def _case_names(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if not names or set(names) - set(CASES):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of cases: choose from {', '.join(CASES)}")
    return names


def release_environment(arguments: argparse.Namespace) -> dict[str, str]:
    checkout, extension = arguments.checkout, arguments.extension
    env: dict[str, str] = {}
    folders: list[Path] = []
    if checkout and (checkout / "vllm_gaudi").is_dir():
        env["HPU_EMULATOR_VLLM_GAUDI"] = str(checkout.resolve())
    elif checkout:
        if not (checkout / "vllm/platforms/hpu.py").is_file():
            raise InputError(f"{checkout} is not a checkout of vllm-gaudi or vllm-fork: pass the top folder of one")
        if not (extension and (extension / "vllm_hpu_extension").is_dir()):
            raise InputError("the fork imports vllm-hpu-extension: pass a checkout of it as the second argument")
        env, folders = dict(_FORK), [checkout.resolve(), extension.resolve()]
    release = [f"vllm=={arguments.vllm.strip().removeprefix('v')}"] if arguments.vllm else []
    folders += map(unpacked, [*release, *arguments.wheels])
    env["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    ready = subprocess.run([EMULATE_VLLM, "true"], env=os.environ | env, stderr=subprocess.PIPE, text=True)
    if ready.returncode:
        raise InputError(ready.stderr.strip().removeprefix("error: "))
    return env


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.model_only and not set(arguments.only or ()) <= set(MODEL_ONLY_CASES):
        parser.error(f"--model-only has only these cases: {', '.join(MODEL_ONLY_CASES)}")
    try:
        env = release_environment(arguments)
    except InputError as error:
        parser.error(str(error))
    names, modes = arguments.only or list(CASES), [arguments.mode] if arguments.mode else _MODES
    run, preload = run_case, inside.preload
    if arguments.model_only:
        run, preload, env = run_model_only, model_only.preload, env | model_only.VARIABLES
        names, modes = arguments.only or MODEL_ONLY_CASES, [arguments.mode or "lazy"]
    print(f"{arguments.layers} layers, on the emulator. Counts are for a whole decode step.", flush=True)
    verdicts = []
    with scratch_folder("engines") as folder, contextlib.closing(Rig(folder, env, preload)) as rig:
        for mode, name, case in chosen(names, modes, arguments.layers, fork=_FORK.items() <= env.items()):
            result = run(rig, case)
            print(f"{mode:8} {name:16} {result.verdict:8} {result.detail}", flush=True)
            if result.log and (arguments.verbose or result.verdict == "CRASH"):
                print(result.log, file=sys.stderr, flush=True)
            if case.setup.mode:  # `stock` shows what the runner does alone, faults included.
                verdicts.append(result.verdict)
    return 0 if set(verdicts) - {"not run"} == {"ok"} else 1


if __name__ == "__main__":
    sys.exit(main())
