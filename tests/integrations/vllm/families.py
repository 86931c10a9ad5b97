"""A tiny model of each family that Intel validates, and of a few more, with what its engine needs.

gpt-oss is missing: the emulator has neither FusedSDPA with sinks nor experts with biases.
"""

import contextlib
import json

from safetensors.torch import load_file, save_file

from tools.runner.checkpoints import TinyModel

LLAMA = TinyModel("Llama")
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
MLA = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
ROUTER = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
DEEPSEEK = {"first_k_dense_replace": 1, **ROUTER, **EXPERTS, **MLA}
QWEN_EXPERTS = {"num_experts": 4, "shared_expert_intermediate_size": 64, **EXPERTS}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "full_attention_interval": 2}
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
INTERLEAVED_MROPE = MROPE | {"mrope_interleaved": True}
GEMMA_4 = {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 128,
    "global_head_dim": 256,
    "vocab_size_per_layer_input": 256,
}
LARGE_GEMMA_4 = GEMMA_4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}

TOWER = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
DEEPSTACK_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0]}
QWEN_TOKENS = {"vision_start": 251, "image_pad": 252, "vision_end": 253, "video_pad": 254}
IMAGE_PROMPT = [5, 17, 251, 252, 253, 99, 4]

TEXT_ONLY = {"language_model_only": True}
ONE_IMAGE = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}


def tiny(family, layers=3, kv_heads=2, *, vision=None, rewrite=None, options=None, fp32=False, **config):
    """The fields of an `EngineSetup`."""
    model = TinyModel(family, layers, kv_heads, config=tuple(config.items()), vision=vision, rewrite=rewrite)
    return {"model": model, "fp32": fp32, "options": options or (TEXT_ONLY if vision else {})}


@contextlib.contextmanager
def editing(file):
    content = json.loads(file.read_text())
    yield content
    file.write_text(json.dumps(content))


@contextlib.contextmanager
def editing_weights(folder):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield weights
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def rename_tokens(folder, tokens):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    with editing(folder / "tokenizer.json") as tokenizer:
        kept = {text: index for text, index in tokenizer["model"]["vocab"].items() if index not in tokens.values()}
        tokenizer["model"]["vocab"] = kept | tokens
        tokenizer["added_tokens"] = [{"id": index, "content": text, **flags} for text, index in tokens.items()]


def with_qwens_processor(folder):
    rename_tokens(folder, {f"<|{name}|>": index for name, index in QWEN_TOKENS.items()})
    with editing(folder / "config.json") as config:
        config |= {f"{name.removesuffix('_pad')}_token_id": index for name, index in QWEN_TOKENS.items()}
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": config["vision_config"]["patch_size"],
        "size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def with_transposed_experts(folder):
    with editing_weights(folder) as weights:
        for name in weights:
            if ".experts." in name:
                weights[name] = weights[name].mT.contiguous()


def with_every_k_norm(folder):
    """vLLM wants one even in a layer that takes its keys from another."""
    with editing_weights(folder) as weights:
        for name in list(weights):
            if "q_norm" in name:
                weights.setdefault(name.replace("q_norm", "k_norm"), weights[name].clone())


def as_minimax_m3(folder):
    with editing(folder / "config.json") as config:
        text = config["text_config"]
        text["hidden_act"] = "swigluoai"
        text["moe_layer_freq"] = [int(kind == "sparse") for kind in text["mlp_layer_types"]]
        config["vision_config"]["img_token_compression_config"] = {}


def as_ernie(folder):
    """vLLM reads one flat configuration, with a value for text and one for images."""
    with editing(folder / "config.json") as config:
        config |= config.pop("text_config") | {"model_type": config["model_type"]}
        config |= {"moe_num_experts": [4, 4], "moe_layer_start_index": [1, 1], "moe_layer_end_index": [3, 3]}
        config |= {"spatial_conv_size": 2, "temporal_conv_size": 2, "use_temporal_conv": True}
        config |= {"im_patch_id": 252, "pixel_hidden_size": 64}
        config["rope_parameters"]["mrope_section"] = [22, 22, 20]
        config["vision_config"] |= {"embed_dim": 64, "mlp_ratio": 1}


def as_ovis(folder):
    """From a Qwen2."""
    with editing_weights(folder) as weights:
        for name in list(weights):
            weights[f"llm.{name}"] = weights.pop(name)
    text = json.loads((folder / "config.json").read_text())
    tower = {"model_type": "aimv2_visual_tokenizer", "backbone_config": TOWER | {"model_type": "aimv2"}}
    config = {"model_type": "ovis", "architectures": ["Ovis"], "hidden_size": text["hidden_size"]}
    (folder / "config.json").write_text(json.dumps(config | {"llm_config": text, "visual_tokenizer_config": tower}))


def as_deepseek_ocr(folder):
    """From a Qwen2Moe, since transformers has no DeepSeek without MLA."""
    rename_tokens(folder, {"<bos>": 251, "<image>": 252, "<eos>": 253})
    with editing(folder / "tokenizer_config.json") as settings:
        settings |= {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    with editing_weights(folder) as weights:
        for name in list(weights):
            tensor = weights.pop(name)
            if "shared_expert_gate" not in name and "bias" not in name:
                weights[name.replace("shared_expert", "shared_experts")] = tensor
    text = json.loads((folder / "config.json").read_text())
    text |= {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"], "first_k_dense_replace": 1}
    text |= {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
    text |= {"kv_lora_rank": None, "qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "v_head_dim": 0}
    config = {"model_type": "deepseek_vl_v2", "architectures": ["DeepseekOCRForCausalLM"], "tile_tag": "2D"}
    projector = {"projector_type": "linear", "n_embed": 256}
    (folder / "config.json").write_text(json.dumps(config | {"language_config": text, "projector_config": projector}))


def as_mistral_large_3(folder):
    """Its text model, from a DeepseekV3."""
    with editing(folder / "config.json") as config:
        config["architectures"] = ["MistralLarge3ForCausalLM"]
        config["llama_4_scaling"] = {"original_max_position_embeddings": 64, "beta": 0.1}


# For those in fp32, vllm-gaudi writes a product of bf16 tensors to an fp32 one, which the emulator cannot do.
FAMILIES = {
    "Llama": tiny("Llama"),
    "Llama4": tiny("Llama4", 8, vision=TOWER, num_local_experts=4, intermediate_size_mlp=64, attention_chunk_size=256),
    "Mistral": tiny("Mistral", sliding_window=None),
    "Mixtral": tiny("Mixtral"),
    "MistralLarge3": tiny("DeepseekV3", 4, 8, rewrite=as_mistral_large_3, **DEEPSEEK),
    "Qwen2": tiny("Qwen2", fp32=True),
    "Qwen2_5_VL": tiny(
        "Qwen2_5_VL",
        vision=QWEN_TOWER | {"out_hidden_size": 1024},
        rewrite=with_qwens_processor,
        options=ONE_IMAGE,  # Without its tower, vllm-gaudi fails to move it to the device.
        fp32=True,
        hidden_size=1024,
        rope_parameters=MROPE,
    ),
    "Qwen3": tiny("Qwen3"),
    "Qwen3Moe": tiny("Qwen3Moe"),
    "Qwen3VL": tiny(
        "Qwen3VL",
        vision=DEEPSTACK_TOWER,
        rewrite=with_qwens_processor,
        options=ONE_IMAGE,
        rope_parameters=INTERLEAVED_MROPE,
    ),
    "Qwen3VLMoe": tiny(
        "Qwen3VLMoe",
        vision=DEEPSTACK_TOWER,
        rewrite=with_transposed_experts,
        rope_parameters=INTERLEAVED_MROPE,
        num_experts=4,
        norm_topk_prob=True,
        **EXPERTS,
    ),
    "Qwen3Next": tiny("Qwen3Next", 6, **QWEN_EXPERTS, **DELTA_NET),
    "Qwen3_5Moe": tiny(
        "Qwen3_5Moe",
        6,
        vision=QWEN_TOWER,
        head_dim=256,
        rope_parameters=INTERLEAVED_MROPE | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
        **QWEN_EXPERTS,
        **DELTA_NET,
    ),
    "Gemma3": tiny("Gemma3", 6, vision=TOWER, sliding_window=128),
    "Gemma4": tiny("Gemma4", 6, vision=TOWER, **LARGE_GEMMA_4),
    "Gemma4-MoE": tiny(
        "Gemma4",
        6,
        vision=TOWER,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=64,
        **LARGE_GEMMA_4,
    ),
    "Gemma4-E": tiny(
        "Gemma4",
        6,
        vision=TOWER,
        rewrite=with_every_k_norm,
        hidden_size_per_layer_input=16,
        num_kv_shared_layers=3,
        **GEMMA_4,
    ),
    "Granite": tiny("Granite"),
    "GraniteMoeHybrid": tiny(
        "GraniteMoeHybrid",
        6,
        head_dim=32,
        layer_types=["mamba", "mamba", "attention"] * 2,
        position_embedding_type="nope",
        num_local_experts=4,
        shared_intermediate_size=64,
        mamba_n_heads=8,
        mamba_d_state=16,
        mamba_chunk_size=128,
    ),
    "GPTBigCode": tiny("GPTBigCode", hidden_size=1024),
    "HunYuanDenseV1": tiny("HunYuanDenseV1", use_qk_norm=True),
    "HunYuanMoEV1": tiny(
        "HunYuanMoEV1",
        use_qk_norm=True,
        num_experts=4,
        moe_topk=2,
        use_mixed_mlp_moe=1,
        num_shared_expert=1,
        moe_intermediate_size=64,
    ),
    "MiniMaxM2-FP8": {"model": TinyModel(fp8="block"), "fp32": False},
    "MiniMaxM3": tiny(
        "MiniMaxM3VL",
        4,
        vision=TOWER,
        rewrite=as_minimax_m3,
        mlp_layer_types=["dense", "sparse", "sparse", "sparse"],
        num_local_experts=4,
        num_experts_per_tok=2,
        dense_intermediate_size=64,
        shared_intermediate_size=64,
    ),
    "DeepseekV3": tiny("DeepseekV3", 4, 8, **DEEPSEEK),
    "DeepseekOCR": tiny(
        "Qwen2Moe",
        4,
        8,
        rewrite=as_deepseek_ocr,
        # It too needs its tower, which has one size. That gets no weights, and no image.
        options={"skip_tokenizer_init": False, "model_loader_extra_config": {"enable_weights_track": False}},
        head_dim=32,
        mlp_only_layers=[0],
        **QWEN_EXPERTS,
    ),
    "Ernie4_5_VLMoe": tiny(
        "Ernie4_5_VLMoe",
        4,
        vision=QWEN_TOWER,
        rewrite=as_ernie,
        hidden_size=1024,
        moe_num_experts=4,
        moe_k=2,
        moe_intermediate_size=[64, 32],
    ),
    "Ovis": tiny("Qwen2", rewrite=as_ovis, options=TEXT_ONLY, fp32=True, head_dim=32),
}
WITH_IMAGES = [name for name, fields in FAMILIES.items() if fields.get("options") is ONE_IMAGE]
