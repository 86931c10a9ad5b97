"""vLLM as a user starts it: the README's `vllm serve` on the sample model, the doctor, and a pretrained model."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time

import pytest
import requests
import torch
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

from hpu_tp.integrations.vllm.corrections.table import FAULTS
from tests.integrations.vllm.manual import vllm_commands
from tools.runner import sample
from tools.runner.engines import EMULATE_VLLM, OPTIONS, free_port, status_in

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def sample_model(tmp_path_factory):
    """Its folder, and transformers' answer to QUESTION."""
    folder = tmp_path_factory.mktemp("sample")
    sample.main([str(folder)])
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return folder, model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, -8:].tolist()


@contextlib.contextmanager
def serving(model, mode, env, log):
    """The README's lines after the install, in that mode, on two ranks and a free port."""
    port = free_port()
    *exports, serve = (line.partition(" #")[0] for line in vllm_commands()[1:])
    serve = re.sub(r"(?<=--tensor-parallel-size )\d+", "2", serve).replace("MODEL", '"$0"')
    command = [
        EMULATE_VLLM,
        "bash",
        "-c",
        "\n".join([*exports, f"HPU_TP_MODE={mode}", f"exec {serve} --port {port}"]),
        model,
    ]
    with log.open("w") as output:
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait(60)


def scrape(session, address):
    """By name and labels. A rank may finish its step a moment after the answer has left."""
    deadline = time.monotonic() + 60
    while True:
        families = text_string_to_metric_families(session.get(f"{address}/metrics", timeout=60).text)
        series = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
        if series["hpu_tp_steps_total", "0"] == series["hpu_tp_steps_total", "1"] or time.monotonic() > deadline:
            return series


# On a Gaudi the workers are spawned, and so inherit nothing that the first process has patched.
@pytest.mark.parametrize(
    ("lazy", "mode", "workers"), [("1", "safe", "spawn"), ("0", "auto", "fork")], ids=["lazy", "compile"]
)
def test_the_readmes_vllm_serve_answers_as_transformers_does(rig, sample_model, tmp_path, lazy, mode, workers):
    (model, expected), log = sample_model, tmp_path / "server.log"
    env = rig.env | {"PT_HPU_LAZY_MODE": lazy, "VLLM_WORKER_MULTIPROC_METHOD": workers, "HPU_EMULATOR_FP32": "1"}
    request = {"messages": QUESTION, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    with serving(model, mode, env, log) as address, requests.Session() as session:
        session.trust_env = False  # No proxy.
        response = session.post(f"{address}/v1/chat/completions", json=request, timeout=600)
        first = scrape(session, address)
        session.post(f"{address}/v1/chat/completions", json=request, timeout=600)
        second = scrape(session, address)

    assert response.ok and response.json()["choices"][0]["token_ids"] == expected, response.text
    (line,) = [line for line in log.read_text().splitlines() if "hpu_tp: mode" in line]
    assert "for HpuMiniMaxM2ForCausalLM at TP=2." in line
    status = status_in(log.read_text())
    assert status["collectives"].on
    for rank in "01":
        assert second["hpu_tp_mode", mode, rank] == 1
        assert {part: second["hpu_tp_part_on", part, rank] for part in status} == {p: s.on for p, s in status.items()}
        # A prompt gives the first token, and each decode step one more.
        assert (first["hpu_tp_steps_total", rank], second["hpu_tp_steps_total", rank]) == (8, 16)
        # Warm-up was skipped, so the first request pays for a prompt's graph and a decode step's.
        captures, compilations = (f"hpu_tp_{name}_after_warmup_total" for name in ("captures", "compilations"))
        assert second[captures, rank] == (2 if lazy == "1" else 0)
        assert (first[compilations, rank] > 0) == (lazy == "0")
        assert second["hpu_tp_fallbacks_total", rank] == second["hpu_tp_failed_audits_total", rank] == 0
        # Both prompts are guarded, and so are three decode steps: two to learn from, and the third layer's audit.
        replay = second["hpu_tp_replayed_steps_total", rank], second["hpu_tp_guarded_steps_total", rank]
        assert replay == ((11, 5) if mode == "auto" else (0, 0))


def test_the_doctor_names_an_inert_plugin_its_corrections_and_sliced_experts(rig, sample_model, tmp_path):
    command = ["hpu-tp", "doctor", "--json", tmp_path / "report.json", "--vllm", sample_model[0], "--", "-tp", "2"]
    done = subprocess.run([EMULATE_VLLM, *command], env=rig.env, capture_output=True, text=True, timeout=600)

    assert done.returncode == 1, done.stderr
    rules = {each["rule"] for each in json.loads((tmp_path / "report.json").read_text())["findings"]}
    assert rules - {"cpu-governor", "cpu-quota"} == {"plugin-inactive", "no-expert-parallelism"}
    assert [fault.part for fault in FAULTS if fault.part not in done.stdout] == []


def test_a_pretrained_model_makes_sense_on_three_ranks(rig):
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])

    def ask():
        from vllm import LLM, SamplingParams

        llm = LLM(model, tensor_parallel_size=3, **OPTIONS | {"skip_tokenizer_init": False, "dtype": "bfloat16"})
        return llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=7), use_tqdm=False)[0].outputs[0].text

    with contextlib.closing(rig.template(lazy=True).fork({"HPU_TP_MODE": "auto"})) as fork:
        assert fork.call(ask) == "The capital of France is Paris."
        assert "hpu_tp: mode auto, for LlamaForCausalLM at TP=3." in fork.log
