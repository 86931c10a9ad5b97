"""One rank of scripts/optimum-llama: a random Llama, sharded and run as in optimum-habana's text-generation example."""

import argparse
import tempfile

import habana_frameworks.torch as htorch
import torch
import torch.distributed as dist
import transformers

NEW_TOKENS = 8

parser = argparse.ArgumentParser(prog="scripts/optimum-llama --")
parser.add_argument("--graphs", action="store_true", help="wrap the model in HPU graphs")
parser.add_argument("--layers", type=int, default=3)
options = parser.parse_args()

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=options.layers,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.2,
    pad_token_id=0,
    eos_token_id=None,
)
prompts = torch.randint(1, config.vocab_size, (2, 5))
reference = transformers.LlamaForCausalLM(config).eval()
expected = reference.generate(prompts, max_new_tokens=NEW_TOKENS, do_sample=False).tolist()

# Importing these patches transformers, so the reference had to come first.
from optimum.habana.distributed import serialization  # noqa: E402
from optimum.habana.distributed.strategy import TensorParallelStrategy  # noqa: E402
from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    reference.save_pretrained(folder)
    adapt_transformers_to_gaudi()
    dist.init_process_group("hccl")
    torch._C._distributed_c10d._register_process_group("default", dist.group.WORLD)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, parallel_strategy=TensorParallelStrategy())
    shard = {"distributed_strategy": "tp", "rank": dist.get_rank(), "world_size": dist.get_world_size()}
    weights = serialization.load_state_dict(folder, source="hf", **shard)
    serialization.load_state_dict_into_model(model, weights, "llama", "hf", **shard)

model = model.eval().to("hpu")
if options.graphs:
    model = htorch.hpu.wrap_in_hpu_graph(model)
for _ in range(2):  # The first round compiles and captures.
    tokens = model.generate(
        prompts.to("hpu"),
        attention_mask=torch.ones_like(prompts).to("hpu"),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        lazy_mode=True,
        hpu_graphs=options.graphs,
    ).tolist()
    if tokens != expected:
        raise SystemExit(f"rank {dist.get_rank()} generated {tokens}, but transformers gives {expected}")
if dist.get_rank() == 0:
    print(f"optimum-habana's Llama gave the tokens of transformers: {tokens}")
dist.destroy_process_group()
