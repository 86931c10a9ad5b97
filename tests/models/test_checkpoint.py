import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_tp.checks.reference import Reference
from hpu_tp.errors import InputError
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.runner import Runner
from hpu_tp.models.shard import Shard
from tests.models.tiny import LAYERS, PROMPTS, STEPS, TINY, OneRank, assert_same_answers, greedy_logits, tiny_model

BLOCK = (16, 12)


def assert_runs_like(model, path):
    expected = greedy_logits(model)
    assert_same_answers(Runner.load(path, OneRank()).generate(PROMPTS, STEPS).logits, expected)
    assert_same_answers(Reference(Checkpoint(path)).logits(PROMPTS, expected.argmax(dim=-1)), expected)


def edit_config(path, **fields):
    (path / "config.json").write_text(json.dumps({**json.loads((path / "config.json").read_text()), **fields}))


def edit_weights(path, change):
    weights = {name: weight.clone() for name, weight in load_file(path / "model.safetensors").items()}
    change(weights)
    save_file(weights, path / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "40KB"}, {"save_original_format": False}])
def test_every_layout_that_transformers_writes(model, tmp_path, options):
    model.save_pretrained(tmp_path, **options)
    assert_runs_like(model, tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"tie_word_embeddings": True},
        {"rotary_dim": None},
        {"rotary_dim": None, "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.75}},
    ],
)
def test_config_options(tmp_path, config):
    model = tiny_model(**config)
    model.save_pretrained(tmp_path)
    assert_runs_like(model, tmp_path)


def test_a_config_saved_with_a_bom_and_crlf(model, copy):
    (copy / "config.json").write_text((copy / "config.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_runs_like(model, copy)


def test_only_the_first_layers(model, folder):
    shallow = tiny_model(num_hidden_layers=1)
    shallow.load_state_dict(model.state_dict(), strict=False)
    runner = Runner(Shard(Checkpoint(folder, layers=1)), OneRank())
    assert_same_answers(runner.generate(PROMPTS, STEPS).logits, greedy_logits(shallow))


@pytest.fixture
def published(copy, tmp_path):
    """A folder laid out like the published model, while `copy` gets the same values unquantized."""
    path, stored = tmp_path / "published", {}
    path.mkdir()

    def quantize(weights):
        for name, weight in weights.items():
            stored[name] = weight
            if not name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
                continue
            rows = [band.split(BLOCK[1], dim=1) for band in weight.split(BLOCK[0])]
            scales = torch.tensor([[block.abs().max() / 448 for block in row] for row in rows])
            spread = torch.kron(scales, torch.ones(BLOCK))[: weight.shape[0], : weight.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            weights[name] = stored[name].float() * spread

    edit_weights(copy, quantize)
    stored[f"model.layers.{LAYERS}.eh_proj.weight"] = torch.ones(2, 2)
    homes = {name: f"model-{index % 3:05}-of-00003.safetensors" for index, name in enumerate(stored)}
    for file in set(homes.values()):
        save_file({name: stored[name] for name in stored if homes[name] == file}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    config = {
        **TINY,
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "head_dim": 8,
        "rotary_dim": 4,
        "rope_theta": 5000000,
        "scoring_func": "sigmoid",
        "qk_norm_type": "per_layer",
        "shared_intermediate_size": 0,
        "sliding_window": None,
        "use_mtp": True,
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK},
    }
    (path / "config.json").write_text(json.dumps(config))
    return path


def test_the_published_layout_in_block_fp8(model, copy, published):
    assert_runs_like(type(model).from_pretrained(copy), published)


@pytest.mark.parametrize("rank", [0, 3, 7])
def test_fp8_shards_that_cut_through_blocks(copy, published, rank):
    quantized, plain = (Shard(Checkpoint(path), rank, 8).layers[-1] for path in (published, copy))
    torch.testing.assert_close(vars(quantized.attention), vars(plain.attention), rtol=0, atol=0)
    torch.testing.assert_close(vars(quantized.moe), vars(plain.moe), rtol=0, atol=0)


@pytest.mark.parametrize(("expert_parallel", "count"), [(False, 25_078), (True, 22_198)])
def test_a_rank_reads_only_its_shard(folder, monkeypatch, expert_parallel, count):
    """About a quarter: every rank reads the norms and routers whole, and the experts do not divide evenly."""
    checkpoint, sizes = Checkpoint(folder), []
    read = checkpoint.read
    monkeypatch.setattr(checkpoint, "read", lambda *args: sizes.append((part := read(*args)).numel()) or part)
    Shard(checkpoint, 0, 4, expert_parallel=expert_parallel)
    assert (sum(sizes), checkpoint.parameters) == (count, 96_478)


def test_replication_logs_the_memory_it_adds(folder, caplog):
    with caplog.at_level("INFO", "hpu_tp"):
        sharded, full = (Shard(Checkpoint(folder), 1, 8, full_qk=full_qk) for full_qk in (False, True))
    # For each of q and k, five eighths of a square and a scale for each row.
    assert (sharded.replicated_bytes, full.replicated_bytes) == (0, LAYERS * 2 * (32 * 32 * 5 // 8 + 32) * 4)
    assert caplog.messages == ["The q/k factors take 0.02 MiB more on rank 1"]


def test_a_rank_whose_vocabulary_is_all_padding(tmp_path):
    tiny_model(vocab_size=9, num_hidden_layers=1).save_pretrained(tmp_path)
    assert Shard(Checkpoint(tmp_path), 7, 8).embedding.tolist() == [[0] * TINY["hidden_size"]] * 2


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def add_tensor(name, *shape):
    return lambda path: edit_weights(path, lambda weights: weights.update({name: torch.ones(shape)}))


def add_shard(path, *files):
    save_file({NORM: torch.ones(32)}, path / "more.safetensors")
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(files))}))


NORM = "model.norm.weight"
V_PROJ = "model.layers.1.self_attn.v_proj"
DAMAGE = {
    "is not a folder": shutil.rmtree,
    "cannot read .*config.json": lambda path: (path / "config.json").unlink(),
    "not a JSON object": lambda path: cut(path / "config.json", 50),
    "not a JSON object in UTF-8": lambda path: (path / "config.json").write_text('{"a":' + "[" * 100_000),
    "LlamaForCausalLM.*give a checkpoint of": lambda path: edit_config(path, architectures=["LlamaForCausalLM"]),
    "hidden_size": lambda path: edit_config(path, hidden_size="wide"),
    "scoring_func='softmax'": lambda path: edit_config(path, scoring_func="softmax"),
    "scaled rotary": lambda path: edit_config(path, rope_scaling={"rope_type": "yarn", "factor": 4}),
    "only supported quantization": lambda path: edit_config(path, quantization_config={"quant_method": "awq"}),
    "config.json implies": lambda path: edit_config(path, vocab_size=102),
    f"lacks the tensor model.layers.{LAYERS}": lambda path: edit_config(path, num_hidden_layers=10**9),
    "model.safetensors is missing": lambda path: (path / "model.safetensors").unlink(),
    "is truncated": lambda path: cut(path / "model.safetensors", -1),
    "truncated or unreadable": lambda path: cut(path / "model.safetensors", 0),
    f"lacks the tensor {NORM}": lambda path: edit_weights(path, lambda w: w.pop(NORM)),
    "stored as I32": lambda path: edit_weights(path, lambda w: w.update({NORM: w[NORM].int()})),
    "stored as F32 but still has a scale_inv": add_tensor(f"{V_PROJ}.weight_scale_inv", 1, 1),
    "v_proj.weight_scale, which the model": add_tensor(f"{V_PROJ}.weight_scale", 32, 1),
    "v_proj.bias, which the model": add_tensor(f"{V_PROJ}.bias", 32),
    "lm_head.bias, which the model": add_tensor("lm_head.bias", 101),
    "experts.10.w1.weight, which": add_tensor("model.layers.0.block_sparse_moe.experts.10.w1.weight", 20, 32),
    "an lm_head of its own": lambda path: edit_config(path, tie_word_embeddings=True),
    "config.json has 2 layers": lambda path: edit_config(path, num_hidden_layers=2),
    "disagree on the rotary base": lambda path: edit_config(path, rope_theta=1e4),
    "disagree on the rotary dimension": lambda path: edit_config(path, rotary_dim=8),
    f"holds {NORM} in two files": lambda path: add_shard(path, "model.safetensors", "more.safetensors"),
    "holds both model.safetensors and": lambda path: add_shard(path, "more.safetensors"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_gets_a_one_line_error(copy, message):
    DAMAGE[message](copy)
    with pytest.raises(InputError, match=message) as raised:
        Checkpoint(copy)
    assert "\n" not in str(raised.value)


def test_what_changes_no_result_is_accepted(model, copy):
    def change(weights):
        weights["model.embed_tokens.weight"] = weights["lm_head.weight"].clone()
        for name in (f"{V_PROJ}.input_scale", f"model.layers.{LAYERS}.input_layernorm.weight", "mtp.norm.weight"):
            weights[name] = torch.ones(1)

    edit_weights(copy, change)
    edit_config(copy, tie_word_embeddings=True, num_mtp_modules=1, rope_theta=5e6, rope_scaling={"type": "default"})
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: "deleted.safetensors"}}))
    checkpoint = Checkpoint(copy)
    assert (checkpoint.config.rotary_base, checkpoint.config.rotary_channels) == (5e6, 4)
    assert torch.equal(Shard(checkpoint).lm_head, model.lm_head.weight)


def test_a_missing_file_of_the_index_is_named(published):
    (published / "model-00001-of-00003.safetensors").unlink()
    with pytest.raises(InputError, match=r"model-00001-of-00003\.safetensors is missing"):
        Checkpoint(published)


def test_more_ranks_than_experts(folder):
    with pytest.raises(InputError, match="exceeds the model's num_local_experts of 10"):
        Shard(Checkpoint(folder), 0, 16, expert_parallel=True)
