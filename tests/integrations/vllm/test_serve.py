"""vLLM as a user starts it: the `vllm serve` command with spawned workers, and a pretrained model."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
from huggingface_hub import snapshot_download
from vllm import SamplingParams

from tests.integrations.vllm.checkpoints import NEW_TOKENS, PROMPTS
from tests.integrations.vllm.engines import OPTIONS, with_engine
from tests.integrations.vllm.manual import vllm_commands


def readme_script(model, port):
    """The README's lines after the install, with a small model on two CPU ranks and on loopback."""
    _, export, serve = vllm_commands()
    serve = re.sub(r"(?<=--tensor-parallel-size )\d+", "2", serve).replace("MODEL", shlex.quote(model))
    options = ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--skip-tokenizer-init"]
    for name, value in OPTIONS.items():
        flag = name.replace("_", "-")
        options.append(f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag}={value}")
    return f"{export}\nexec {serve} {shlex.join(options)}"


@contextlib.contextmanager
def serving(model, env, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["bash", "-c", readme_script(model, port)]
    env = os.environ | env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with log.open("w") as output:
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 500
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait(10)


@pytest.mark.timeout(600)
def test_the_readmes_vllm_serve_answers_through_spawned_workers(checkpoint, tmp_path):
    model, log = checkpoint(kv_heads=2), tmp_path / "server.log"
    # The Gaudi platforms spawn their workers, so nothing that the first process patched is inherited.
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "TORCHDYNAMO_DISABLE": "1"}
    request = {"prompt": PROMPTS[0], "max_tokens": NEW_TOKENS, "temperature": 0, "return_token_ids": True}
    with serving(model.path, env, log) as address, requests.Session() as session:
        session.trust_env = False  # No proxy.
        response = session.post(f"{address}/v1/completions", json=request, timeout=120)

    assert response.json()["choices"][0]["token_ids"] == model.tokens[0], response.text
    (summary,) = [line for line in log.read_text().splitlines() if "hpu_tp: mode" in line]
    assert "hpu_tp: mode safe, for MiniMaxM2ForCausalLM at TP=2." in summary
    assert "adaptive in 3 layers: 0 all-reduces per forward pass up to 256 tokens and 3 above, instead of 3." in summary


def test_the_page_on_runners_gives_the_same_commands():
    assert vllm_commands("docs/runners.md") == vllm_commands()[1:]


def test_a_pretrained_model_writes_the_same_text_with_the_plugin_on_and_off():
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])

    def ask(llm):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (answer,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
        return answer.outputs[0].text, llm.collective_rpc("communicator_class")

    (text_off, classes_off), log_off = with_engine(ask, model, 3, {"HPU_TP_MODE": "off"})
    (text_on, classes_on), _ = with_engine(ask, model, 3, {"HPU_TP_MODE": "auto"})

    assert text_on == text_off
    assert "Paris" in text_on
    assert classes_off == ["MarkingCommunicator"] * 3
    assert classes_on == ["HpuTpMarkingCommunicator"] * 3
    assert "hpu_tp:" not in log_off
