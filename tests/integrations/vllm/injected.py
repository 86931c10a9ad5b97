"""Faults to put into vLLM, each as a patch that has yet to be started."""

import os
import re
from unittest import mock


def _with_outputs(change):
    from vllm.v1.engine.output_processor import OutputProcessor

    process = OutputProcessor.process_outputs

    def changed(self, outputs, *args, **kwargs):
        change([output for output in outputs if output.new_token_ids and output.new_logprobs])
        return process(self, outputs, *args, **kwargs)

    return mock.patch.object(OutputProcessor, "process_outputs", changed)


def second_best_token():
    """Only in greedy requests, and with the right log-probabilities."""

    def change(outputs):
        for output in outputs:
            if output.request_id.startswith("greedy"):
                output.new_token_ids = [int(output.new_logprobs.logprob_token_ids[0][2])]

    return _with_outputs(change)


def swapped_requests():
    """Two greedy requests get each other's tokens and log-probabilities, so each answer is true to itself."""

    def change(outputs):
        greedy = [output for output in outputs if output.request_id.startswith("greedy")]
        if len(greedy) >= 2:
            first, second = greedy[-2:]
            first.new_token_ids, second.new_token_ids = second.new_token_ids, first.new_token_ids
            first.new_logprobs, second.new_logprobs = second.new_logprobs, first.new_logprobs

    return _with_outputs(change)


def ignored_option(name="top_k", value=0):
    from vllm.v1.engine.core import EngineCore

    preprocess = EngineCore.preprocess_add_request

    def without_it(self, request):
        setattr(request.sampling_params, name, value)
        return preprocess(self, request)

    return mock.patch.object(EngineCore, "preprocess_add_request", without_it)


def wrong_experts():
    """The second half of 8 experts is loaded one place off, so that the weights agree with the layer's own maths."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    read = DefaultModelLoader.get_all_weights

    def shifted(*args, **kwargs):
        for name, weight in read(*args, **kwargs):
            yield re.sub(r"(?<=experts\.)[4-7]", lambda found: str(4 + (int(found[0]) + 1) % 4), name), weight

    return mock.patch.object(DefaultModelLoader, "get_all_weights", shifted)


def register():
    """As a plugin of vLLM. INJECTED names the fault, and the modes that have it."""
    fault, *modes = os.environ["INJECTED"].split()
    if os.environ["HPU_TP_MODE"] in modes:
        globals()[fault]().start()


def as_plugin(folder):
    """Returns the folder, for PYTHONPATH."""
    (info := folder / "injected-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: injected\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\ninjected = {__name__}:register\n")
    return folder
