"""Which of a GGUF file's tensors holds each weight."""

from typing import NamedTuple

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture
from tenuto.kernels.roles import Role
from tenuto.models.fused.families import Family
from tenuto.models.gguf import rope
from tenuto.models.gguf.file import GGUFFile

Weight = tuple[Role, int, bool]
"""A role, a layer, and whether the bias is meant."""

_NAMES: dict[Role, str] = {
    "embedding": "token_embd.weight",
    "final_norm": "output_norm.weight",
    "head": "output.weight",
    "attention_norm": "blk.{}.attn_norm.weight",
    "query": "blk.{}.attn_q.weight",
    "key": "blk.{}.attn_k.weight",
    "value": "blk.{}.attn_v.weight",
    "query_norm": "blk.{}.attn_q_norm.weight",
    "key_norm": "blk.{}.attn_k_norm.weight",
    "output": "blk.{}.attn_output.weight",
    "output_norm": "blk.{}.post_attention_norm.weight",
    "mlp_norm": "blk.{}.ffn_norm.weight",
    "gate": "blk.{}.ffn_gate.weight",
    "up": "blk.{}.ffn_up.weight",
    "down": "blk.{}.ffn_down.weight",
    "down_norm": "blk.{}.post_ffw_norm.weight",
    "layer_scale": "blk.{}.layer_output_scale.weight",
    "delta_qkv": "blk.{}.attn_qkv.weight",
    "delta_gate": "blk.{}.attn_gate.weight",
    "delta_beta": "blk.{}.ssm_beta.weight",
    "delta_step": "blk.{}.ssm_alpha.weight",
    "delta_conv": "blk.{}.ssm_conv1d.weight",
    "delta_step_bias": "blk.{}.ssm_dt.bias",
    "delta_log_rate": "blk.{}.ssm_a",
    "delta_gain": "blk.{}.ssm_norm.weight",
    "delta_output": "blk.{}.ssm_out.weight",
    "router": "blk.{}.ffn_gate_inp.weight",
    "expert_gate": "blk.{}.ffn_gate_exps.weight",
    "expert_up": "blk.{}.ffn_up_exps.weight",
    "expert_down": "blk.{}.ffn_down_exps.weight",
    "shared_gate": "blk.{}.ffn_gate_inp_shexp.weight",
    "router_norm": "blk.{}.ffn_gate_inp.scale",
    "expert_scales": "blk.{}.ffn_down_exps.scale",
    "expert_input_norm": "blk.{}.pre_ffw_norm_2.weight",
    "expert_output_norm": "blk.{}.post_ffw_norm_2.weight",
    "shared_output_norm": "blk.{}.post_ffw_norm_1.weight",
    "input_embedding": "per_layer_token_embd.weight",
    "input_projection": "per_layer_model_proj.weight",
    "input_norm": "per_layer_proj_norm.weight",
    "input_gate": "blk.{}.inp_gate.weight",
    "input_output": "blk.{}.proj.weight",
    "input_output_norm": "blk.{}.post_norm.weight",
}
_JOINED: dict[str, tuple[Role, ...]] = {
    "blk.{}.attn_qkv": ("query", "key", "value"),
    "blk.{}.attn_qkv_gate": ("delta_qkv", "delta_gate"),
    "blk.{}.ssm_beta_alpha": ("delta_beta", "delta_step"),
    "blk.{}.ffn_gate_up_exps": ("expert_gate", "expert_up"),
}
"""Tensors that some files have in place of several, with the outputs of each in turn."""


class Place(NamedTuple):
    tensor: str
    outputs: slice | None = None
    """The weight's part of a joined tensor."""


def tensor_name(family: Family, role: Role, layer: int, *, bias: bool = False) -> str:
    name = _NAMES[role]
    if role == "mlp_norm" and family.attention_gate:
        name = _NAMES["output_norm"]
    elif role in ("gate", "up", "down") and family.shared_expert == "gated":
        name = f"blk.{{}}.ffn_{role}_shexp.weight"
    return name.format(layer).replace(".weight", ".bias" if bias else ".weight")


def locate(file: GGUFFile, family: Family, shape: Architecture) -> dict[Weight, Place]:
    """Every weight's place. The file must have each in its shape, and nothing else that counts."""
    ends: list[Role] = ["embedding", "final_norm"]
    if not shape.tied:
        ends.append("head")
    weights: list[Weight] = [(role, 0, False) for role in ends]
    for layer in range(shape.layers):
        weights += [(role, layer, False) for role in shape.roles(layer)]
        weights += [(role, layer, True) for role in shape.roles(layer) if role in shape.biased]
    places = {weight: _place(file, family, shape, *weight) for weight in weights}

    # Files keep these for the layers that read another's keys and values.
    unused: tuple[Role, ...] = ("key", "value", "key_norm")
    known = {*rope.TENSORS, *(place.tensor for place in places.values())}
    for layer in range(shape.kv_layers, shape.layers):
        known.update(tensor_name(family, role, layer) for role in unused)
    drafting = range(shape.layers, min(file.size("{arch}.block_count"), len(file.tensors)))
    left_out = tuple(f"blk.{layer}." for layer in drafting)
    if unknown := [name for name in file.tensors.keys() - known if not name.startswith(left_out)]:
        raise InvalidInput(
            f"{file.path} has the tensor {min(unknown)}, which tenuto does not know in "
            f"{file.arch}; name the model in safetensors instead"
        )
    return places


def _place(
    file: GGUFFile, family: Family, shape: Architecture, role: Role, layer: int, bias: bool
) -> Place:
    name = tensor_name(family, role, layer, bias=bias)
    sizes = list(shape.shape(role, layer)[:1] if bias else shape.shape(role, layer))
    place, axis = Place(name), 0 if bias else -2
    for stem, roles in _JOINED.items():
        joined = stem.format(layer) + (".bias" if bias else ".weight")
        if role in roles and joined in file.tensors:
            outputs = [shape.shape(each, layer)[-2] for each in roles]
            start = sum(outputs[: roles.index(role)])
            place, sizes[axis] = Place(joined, slice(start, start + sizes[axis])), sum(outputs)
    found = file.entry(place.tensor).shape
    # The converter and the quantiser drop some sizes of 1.
    if [each for each in found if each != 1] != [each for each in sizes if each != 1]:
        raise InvalidInput(
            f"{file.path} has {place.tensor} of shape {found}, but its keys imply {tuple(sizes)}"
        )
    return place
