"""The layers that some families add to attention and an MLP, as a config.json gives them."""

from dataclasses import replace

from tenuto.kernels.architecture import Architecture, DeltaNet, Experts
from tenuto.models.fused.families import Family
from tenuto.models.fused.rope import FULL, SLIDING, layer_type_rope
from tenuto.models.fused.settings import Settings, malformed, positive, section, size, unsupported

LINEAR = "linear_attention"


def layer_types(family: Family, config: Settings, layers: int) -> list[str]:
    switched_off = "use_sliding_window" in family.defaults and not config["use_sliding_window"]
    has_window = config.get("sliding_window") is not None and not switched_off
    kinds, known = config.get("layer_types"), [FULL, SLIDING] if has_window else [FULL]
    if "full_attention_interval" in family.defaults:
        known, interval = [FULL, LINEAR], size(config, "full_attention_interval")
        kinds = kinds or [LINEAR if (i + 1) % interval else FULL for i in range(layers)]
    elif kinds is None:
        slides = has_window or "sliding_window_pattern" in family.defaults
        kinds = [SLIDING if slides and family.slides(config, i) else FULL for i in range(layers)]
    if not (isinstance(kinds, list) and len(kinds) == layers and all(k in known for k in kinds)):
        raise unsupported("layer_types", kinds, f"{' or '.join(known)} for each of {layers} layers")
    if set(kinds) == {LINEAR}:
        raise unsupported("layer_types", kinds, "a layer of attention")
    # transformers overrules the type of Gemma 4's last layer.
    return [*kinds[:-1], FULL] if is_gemma4(family) else kinds


def is_gemma4(family: Family) -> bool:
    return "global_head_dim" in family.defaults


def delta_net(config: Settings, kinds: list[str]) -> DeltaNet | None:
    if LINEAR not in kinds:
        return None
    if config.get("hidden_act") not in (None, "silu", "swish"):
        raise unsupported("hidden_act", config["hidden_act"], "silu in DeltaNet")
    net = DeltaNet(
        layers=tuple(i for i, kind in enumerate(kinds) if kind == LINEAR),
        key_heads=size(config, "linear_num_key_heads"),
        value_heads=size(config, "linear_num_value_heads"),
        key_dim=size(config, "linear_key_head_dim"),
        value_dim=size(config, "linear_value_head_dim"),
        taps=size(config, "linear_conv_kernel_dim"),
    )
    if net.value_heads % net.key_heads:
        raise malformed("linear_num_key_heads", net.key_heads, f"a divisor of {net.value_heads}")
    return net


def experts(family: Family, config: Settings, layers: int) -> Experts | None:
    if not ("num_experts" in family.defaults or (is_gemma4(family) and config["enable_moe_block"])):
        return None
    routed, renormalised = tuple(range(layers)), True
    count = size(config, "num_experts", least=0)
    if "decoder_sparse_step" in family.defaults:
        step, dense = size(config, "decoder_sparse_step"), config["mlp_only_layers"] or []
        if not isinstance(dense, list):
            raise malformed("mlp_only_layers", dense, "a list")
        count = size(config, "num_local_experts", count, least=0)
        routed = tuple(i for i in routed if count and (i + 1) % step == 0 and i not in dense)
        renormalised = bool(config["norm_topk_prob"])
    if not routed:
        return None
    name = "top_k_experts" if is_gemma4(family) else "num_experts_per_tok"
    if (chosen := size(config, name)) > count:
        raise malformed(name, chosen, f"at most the {count} experts")
    ffn = size(config, "moe_intermediate_size")
    return Experts(routed, count, chosen, ffn, renormalised, family.shared_expert)


def as_gemma4(shape: Architecture, config: Settings) -> Architecture:
    """Add what Gemma 4 has beyond Gemma 3."""
    # Images see each other both ways with "vision", but text does not.
    if (both_ways := config["use_bidirectional_attention"]) not in (None, False, "vision"):
        raise unsupported("use_bidirectional_attention", both_ways, '"vision" or none')
    inputs = size(config, "hidden_size_per_layer_input", 0, least=0)
    if inputs and config["vocab_size_per_layer_input"] != shape.vocab_size:
        name = "vocab_size_per_layer_input"
        raise unsupported(name, config[name], "the same as vocab_size")
    shared = size(config, "num_kv_shared_layers", 0, least=0)
    kinds = list(map(shape.slides, range(shape.layers)))
    if set(kinds[: max(shape.layers - shared, 0)]) != set(kinds):
        raise unsupported("num_kv_shared_layers", shared, "keys for each type of layer")
    kv_heads, head_dim = _full_heads(shape, config)
    cap = "final_logit_softcapping"
    return replace(
        shape,
        rope=layer_type_rope(config, FULL, head_dim),
        query_divisor=1.0,
        full_heads=(kv_heads, head_dim),
        value_norm=True,
        keys_as_values=bool(config.get("attention_k_eq_v")),
        shared_kv_layers=shared,
        shared_kv_ffn=2 * shape.ffn if shared and config.get("use_double_wide_mlp") else None,
        layer_inputs=inputs,
        layer_scales=True,
        logit_cap=None if config[cap] is None else positive(config, cap),
    )


def _full_heads(shape: Architecture, config: Settings) -> tuple[int, int]:
    """Published checkpoints have two settings, which transformers saves as one for each layer."""
    own: Settings = {"head_dim": config["global_head_dim"]}
    if config.get("attention_k_eq_v"):
        own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    if config["per_layer_config"] is not None:
        given = section(config, "per_layer_config")
        by_layer = {key.lstrip("0") or "0": section(given, key) for key in given}
        own = by_layer.get(str(shape.layers - 1), {})
        alike = {str(i): own for i in range(shape.layers) if own and not shape.slides(i)}
        if by_layer != alike or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise unsupported("per_layer_config", given, f"one shape of heads for all of {FULL}")
    kv_heads = size(own, "num_key_value_heads", shape.kv_heads)
    return kv_heads, size(own, "head_dim", shape.head_dim)
