"""A tiny MiniMax-M2, and transformers' own greedy decoding of it."""

import torch

from hpu_tp.checks.reference import random_model

LAYERS = 3
STEPS = 4
PROMPTS = [[100, 3, 57, 20, 88], [0, 64, 31]]
# Neither the vocabulary, the experts nor their width divides evenly, and TP 8 exceeds the KV heads.
TINY = {
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_local_experts": 10,
    "num_experts_per_tok": 3,
    "vocab_size": 101,
}


def tiny_model(**config):
    return random_model(**{**TINY, **config})


def greedy_logits(model, prompts=PROMPTS, steps=STEPS):
    options = {"max_new_tokens": steps, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack([torch.cat(model.generate(torch.tensor([prompt]), **options).logits) for prompt in prompts])


def assert_same_answers(logits, expected):
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    assert logits.argmax(dim=-1).tolist() == expected.argmax(dim=-1).tolist()


class OneRank:
    rank, size = 0, 1

    def all_reduce(self, x):
        raise AssertionError("a single rank needs no collective")

    all_gather = all_reduce
