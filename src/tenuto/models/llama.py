"""From a Llama checkpoint in Hugging Face's layout to a decoder, without transformers' help."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import torch
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from tenuto.errors import InvalidInput, NotFound
from tenuto.kernels.architecture import Architecture, Role, Rope
from tenuto.kernels.batch import Decoder
from tenuto.models.hub import read_json

_NAMES: dict[Role, str] = {
    "embedding": "model.embed_tokens.weight",
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "query": "model.layers.{}.self_attn.q_proj.weight",
    "key": "model.layers.{}.self_attn.k_proj.weight",
    "value": "model.layers.{}.self_attn.v_proj.weight",
    "output": "model.layers.{}.self_attn.o_proj.weight",
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}

# Settings that would change the arithmetic, and the only value of each that the kernels have.
_SUPPORTED: dict[str, object] = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "auto_map": None,
    "quantization_config": None,
    "sliding_window": None,
    "attention_chunk_size": None,
    "layer_types": None,
    "per_layer_config": None,
}


def load_decoder(
    folder: Path, *, kv_dtype: torch.dtype, weights: str = "auto"
) -> tuple[Decoder, dict[str, str]]:
    """The decoder, and what identifies it: its weights' content, its settings and its dtypes."""
    if weights not in ("auto", "int8"):
        raise InvalidInput(f'weights must be "auto" or "int8", not {weights!r}')
    checkpoint = Checkpoint(folder)
    shape = checkpoint.architecture
    from tenuto.kernels.cpu.decoder import FusedDecoder  # Numba is slow to import.

    decoder = FusedDecoder(shape, checkpoint.read, kv_dtype, int8=weights == "int8")
    settings = {name: value for name, value in asdict(shape).items() if name != "max_context"}
    return decoder, {
        "weights": checkpoint.digest(),
        "config": blake3(json.dumps(settings, sort_keys=True).encode()).hexdigest(),
        "dtype": f"kv={str(kv_dtype).removeprefix('torch.')} weights={weights}",
    }


class Checkpoint:
    """A folder's config.json and safetensors files, checked against each other."""

    def __init__(self, folder: Path) -> None:
        shape = _architecture(read_json(folder / "config.json"))
        self._files = _locate_tensors(folder)
        self._digests: dict[str, bytes] = {}
        self.architecture = shape
        if shape.tied and _NAMES["head"] in self._files:
            # As in transformers, a stored head that differs from the embedding is used.
            tied = torch.equal(self.read("head", 0), self.read("embedding", 0))
            self.architecture = shape = replace(shape, tied=tied)
            if tied:
                del self._files[_NAMES["head"]], self._digests[_NAMES["head"]]
        if shape.layers > len(self._files):
            raise InvalidInput(f"{folder} has too few tensors for {shape.layers} layers")
        roles = [role for role in get_args(Role) if role != "head" or not shape.tied]
        expected = {_NAMES[role].format(i) for role in roles for i in range(shape.layers)}
        # Old checkpoints store the rotary frequencies, which follow from the config.
        found = {name for name in self._files if not name.endswith("rotary_emb.inv_freq")}
        for problem, names in (("lacks", expected - found), ("has an unknown", found - expected)):
            if names:
                raise InvalidInput(
                    f"{folder} {problem} tensor {min(names)}; its weights and its config.json "
                    "must describe the same Llama model"
                )

    def read(self, role: Role, layer: int) -> torch.Tensor:
        """A view of the file, which leaves memory when the tensor is dropped."""
        name = _NAMES[role].format(layer)
        with safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != (shape := self.architecture.shape(role)):
            raise InvalidInput(f"{name} is {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise InvalidInput(
                f"{name} is {tensor.dtype}; use bfloat16, float16 or float32 weights"
            )
        digest = blake3(f"{name} {tensor.dtype} {shape}\n".encode())
        self._digests[name] = digest.update(tensor.view(torch.uint8).numpy().data).digest()
        return tensor

    def digest(self) -> str:
        """Of every tensor that has been read, whichever files hold them."""
        return blake3(b"".join(self._digests[name] for name in sorted(self._digests))).hexdigest()


def _locate_tensors(folder: Path) -> dict[str, Path]:
    paths, index = [folder / "model.safetensors"], folder / "model.safetensors.index.json"
    if index.exists() and not paths[0].exists():
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise InvalidInput(f"{index} has no weight_map; download the model again")
        paths = [folder / name for name in sorted(set(map(str, shards.values())))]
    files: dict[str, Path] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        except OSError as error:
            raise NotFound(f"cannot read {path}; the weights must be safetensors files") from error
        except SafetensorError as error:
            raise InvalidInput(f"{path} is damaged ({error}); download it again") from error
    return files


def _architecture(config: dict[str, Any]) -> Architecture:
    if config.get("model_type") != "llama":
        raise _unsupported("model_type", config.get("model_type"), "'llama'")
    for name, supported in _SUPPORTED.items():
        if config.get(name) not in (None, supported):
            raise _unsupported(name, config[name], f"{supported!r}")
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads", heads)
    head_dim = _size(config, "head_dim", hidden // heads)
    if heads % kv_heads:
        raise _unsupported("num_key_value_heads", kv_heads, f"a divisor of the {heads} heads")
    if head_dim % 2:
        raise _unsupported("head_dim", head_dim, "an even number, as RoPE turns pairs")
    return Architecture(
        layers=_size(config, "num_hidden_layers"),
        hidden=hidden,
        ffn=_size(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=_size(config, "vocab_size"),
        max_context=_size(config, "max_position_embeddings", 2048),
        norm_eps=_positive(config, "rms_norm_eps", 1e-6),
        rope=_rope(config),
        tied=bool(config.get("tie_word_embeddings")),
    )


def _rope(config: dict[str, Any]) -> Rope:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise _unsupported("RoPE settings", rope, "an object")
    for name, value in rope.items():
        if isinstance(value, dict):
            raise _unsupported(f"RoPE for {name}", value, "one setting for every layer")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported("partial_rotary_factor", rope["partial_rotary_factor"], "1")
    theta = _positive(rope, "rope_theta", _positive(config, "rope_theta", 10000.0))
    match rope.get("rope_type", rope.get("type", "default")):
        # Dynamic scaling begins past max_position_embeddings, where no sequence goes.
        case "default" | "dynamic":
            return Rope(theta)
        case "linear":
            return Rope(theta, _positive(rope, "factor"))
        case "llama3":
            low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
            if high <= low:
                raise _unsupported("high_freq_factor", high, f"more than low_freq_factor, {low}")
            context = _size(rope, "original_max_position_embeddings")
            return Rope(theta, _positive(rope, "factor"), (context, low, high))
        case other:
            raise _unsupported("rope_type", other, "default, dynamic, linear or llama3")


def _size(settings: dict[str, Any], name: str, default: int | None = None) -> int:
    value = default if settings.get(name) is None else settings[name]
    if type(value) is not int or value < 1:
        raise _unsupported(name, value, "a positive integer")
    return value


def _positive(settings: dict[str, Any], name: str, default: float | None = None) -> float:
    value = default if settings.get(name) is None else settings[name]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _unsupported(name, value, "a positive number")
    return float(value)


def _unsupported(name: str, value: object, supported: str) -> InvalidInput:
    return InvalidInput(f"config.json has {name} = {value!r}, but the decoder needs {supported}")
