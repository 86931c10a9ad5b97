"""A Hugging Face checkpoint folder, checked from its headers and read one slice at a time."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hpu_tp.errors import InputError
from hpu_tp.models.config import read_config, read_json

ALL = slice(None)
_SCALE = "_scale_inv"
_FLOATS = ("F64", "F32", "F16", "BF16")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
# Multi-token prediction, a table that the config implies, and scales for activations, which stay unquantized here.
_UNUSED = re.compile(r"(^|\.)mtp|\.(inv_freq|input_scale|[qkv]_scale|kv_scale)$")
_ROWS_COMPARED = 4096


class Checkpoint:
    """Opening one raises InputError unless its files and its config describe one model.

    `layers` keeps only the first so many. The multi-token prediction layers are ignored.
    """

    def __init__(self, folder: str | Path, *, layers: int | None = None) -> None:
        self.folder = Path(folder).expanduser()
        if not self.folder.is_dir():
            raise InputError(f"{self.folder} is not a folder: give the folder with config.json and the safetensors")
        self.config = read_config(self.folder)
        depth = self.config.num_hidden_layers
        if layers is not None:
            if not 0 < layers <= depth:
                raise InputError(f"cannot run {layers} layers of {self.folder}: use 1 to {depth}")
            self.config = msgspec.structs.replace(self.config, num_hidden_layers=layers)
        self._homes: dict[str, Any] = {}
        for file in map(_open, self._paths()):
            for name in file.keys():  # noqa: SIM118
                if self._homes.setdefault(name, file) is not file:
                    raise InputError(f"{self.folder} holds {name} in two files: download it again, to an empty folder")
        # transformers can also write its in-memory layout, with a layer's experts stacked in two tensors.
        self._stacked = "model.layers.0.mlp.experts.gate_up_proj" in self._homes
        self.shapes: dict[str, list[int]] = {}
        for name, shape in self._expected_shapes():
            self._check(name, shape)
            self.shapes[name] = shape
        self._check_the_rest(depth)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def moe_prefix(self, layer: int) -> str:
        return f"model.layers.{layer}.{'mlp' if self._stacked else 'block_sparse_moe'}"

    def read(self, name: str, *index: int | slice) -> Tensor:
        """Reads only `tensor[index]`, with one index for each dimension or none. FP8 comes back as fp32."""
        stored = self._homes[name].get_slice(name)
        shape = stored.get_shape()
        index = index or (ALL,) * len(shape)
        values = stored[index]
        if stored.get_dtype() in _FLOATS or self.config.fp8_block is None:
            return values
        scales = self._homes[name + _SCALE].get_slice(name + _SCALE)[(*index[:-2], ALL, ALL)].float()
        rows, columns = (
            torch.arange(size)[part] // block
            for size, part, block in zip(shape[-2:], index[-2:], self.config.fp8_block, strict=True)
        )
        return values.float() * scales[rows][:, columns]

    def read_expert(self, layer: int, expert: int, channels: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The gate, up and down projections of one expert, for a range of its inner channels."""
        prefix = f"{self.moe_prefix(layer)}.experts"
        if not self._stacked:
            return (
                self.read(f"{prefix}.{expert}.w1.weight", channels, ALL),
                self.read(f"{prefix}.{expert}.w3.weight", channels, ALL),
                self.read(f"{prefix}.{expert}.w2.weight", ALL, channels),
            )
        width = self.config.intermediate_size
        return (
            self.read(f"{prefix}.gate_up_proj", expert, channels, ALL),
            self.read(f"{prefix}.gate_up_proj", expert, slice(width + channels.start, width + channels.stop), ALL),
            self.read(f"{prefix}.down_proj", expert, ALL, channels),
        )

    def _paths(self) -> list[Path]:
        single = self.folder / "model.safetensors"
        index = self.folder / "model.safetensors.index.json"
        if not index.exists():
            return [single]
        try:
            homes = msgspec.convert(read_json(index).get("weight_map"), dict[str, str])
        except msgspec.ValidationError:
            raise InputError(f"{index} has no valid weight_map: download it again") from None
        paths = [self.folder / name for name in sorted(set(homes.values()))]
        if not single.exists() or single in paths:
            return paths
        # transformers would read the one, and vLLM the other.
        if any(path.exists() for path in paths):
            raise InputError(f"{self.folder} holds both {single.name} and the files of {index.name}: remove one set")
        return [single]

    def _expected_shapes(self) -> Iterator[tuple[str, list[int]]]:
        config = self.config
        hidden = config.hidden_size
        width = config.intermediate_size
        experts = config.num_local_experts
        q = config.num_attention_heads * config.head_dim
        kv = config.num_key_value_heads * config.head_dim
        yield "model.embed_tokens.weight", [config.vocab_size, hidden]
        yield "model.norm.weight", [hidden]
        if not config.tie_word_embeddings:
            yield "lm_head.weight", [config.vocab_size, hidden]
        for layer in range(config.num_hidden_layers):
            for name, shape in {
                "input_layernorm": [hidden],
                "post_attention_layernorm": [hidden],
                "self_attn.q_proj": [q, hidden],
                "self_attn.k_proj": [kv, hidden],
                "self_attn.v_proj": [kv, hidden],
                "self_attn.o_proj": [hidden, q],
                "self_attn.q_norm": [q],
                "self_attn.k_norm": [kv],
            }.items():
                yield f"model.layers.{layer}.{name}.weight", shape
            moe = self.moe_prefix(layer)
            yield f"{moe}.gate.weight", [experts, hidden]
            yield f"{moe}.e_score_correction_bias", [experts]
            if self._stacked:
                yield f"{moe}.experts.gate_up_proj", [experts, 2 * width, hidden]
                yield f"{moe}.experts.down_proj", [experts, hidden, width]
                continue
            for expert in range(experts):
                yield f"{moe}.experts.{expert}.w1.weight", [width, hidden]
                yield f"{moe}.experts.{expert}.w3.weight", [width, hidden]
                yield f"{moe}.experts.{expert}.w2.weight", [hidden, width]

    def _check(self, name: str, shape: list[int]) -> None:
        if name not in self._homes:
            raise InputError(f"{self.folder} lacks the tensor {name}: download the whole checkpoint again")
        stored = self._homes[name].get_slice(name)
        if stored.get_shape() != shape:
            raise InputError(
                f"{name} in {self.folder} has shape {stored.get_shape()}, but config.json implies {shape}: "
                "use the config that came with these weights"
            )
        if stored.get_dtype() in _FLOATS:
            if name + _SCALE in self._homes:
                raise InputError(
                    f"{name} in {self.folder} is stored as {stored.get_dtype()} but still has a scale_inv, which may "
                    "or may not have been applied: use the FP8 checkpoint, or a dequantised one without scales"
                )
            return
        block = self.config.fp8_block
        if stored.get_dtype() != "F8_E4M3" or block is None or len(shape) < 2:
            raise InputError(
                f"{name} in {self.folder} is stored as {stored.get_dtype()}: "
                "use unquantized weights, or block FP8 with its quantization_config"
            )
        self._check(name + _SCALE, [*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1])])

    def _check_the_rest(self, depth: int) -> None:
        """A tensor that the model would not read, such as a bias, means that it is not the model that was saved."""
        for name in self._homes:
            if name.removesuffix(_SCALE) in self.shapes or _UNUSED.search(name):
                continue
            if (match := _LAYER.match(name)) and int(match[1]) >= self.config.num_hidden_layers:
                if (
                    int(match[1]) >= depth + self.config.num_mtp_modules
                    and f"{match[0]}eh_proj.weight" not in self._homes
                ):
                    raise InputError(
                        f"{self.folder} holds {name}, but config.json has {depth} layers: "
                        "use the config that came with these weights, and --layers to run fewer"
                    )
            elif name == "lm_head.weight":
                self._check_tied()
            else:
                raise InputError(
                    f"{self.folder} holds {name}, which the model of its config.json does not have: "
                    "use the config that came with these weights"
                )

    def _check_tied(self) -> None:
        names = "lm_head.weight", "model.embed_tokens.weight"
        self._check(names[0], self.shapes[names[1]])
        for start in range(0, self.config.vocab_size, _ROWS_COMPARED):
            rows = slice(start, min(start + _ROWS_COMPARED, self.config.vocab_size))
            if not torch.equal(*(self.read(name, rows, ALL).float() for name in names)):
                raise InputError(
                    f"{self.folder} has an lm_head of its own, but config.json sets tie_word_embeddings: "
                    "set that to false, or remove lm_head.weight"
                )


def _open(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is missing: download the checkpoint's safetensors files")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is truncated or unreadable ({error}): download it again") from None
