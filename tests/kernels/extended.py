"""Tiny random checkpoints with experts, DeltaNet or Gemma 4's layers, saved by transformers."""

from copy import deepcopy

import torch

from tests.kernels.harness import edit_config, edit_tensors
from tests.tiny_models import LLAMA, write_byte_tokenizer

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# Few of these sizes are a multiple of a vector or a tile.
_COMMON = {
    key: LLAMA[key] for key in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")
}
_COMMON |= {"hidden_size": 72, "num_hidden_layers": 3, "max_position_embeddings": 4096}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24}
_MLP = {"intermediate_size": 50}
_EXPERTS = {"num_experts": 7, "moe_intermediate_size": 40}
_DELTA = {"layer_types": [LINEAR, FULL, LINEAR], "linear_key_head_dim": 20}
_DELTA |= {"linear_value_head_dim": 36, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_GEMMA = _MLP | {"sliding_window": 40, "global_head_dim": 40, "final_logit_softcapping": 4.0}

EXTENDED = {
    "qwen3_moe": (
        "qwen3_moe",
        _MLP | _EXPERTS | {"num_experts_per_tok": 3, "mlp_only_layers": [1]},
    ),
    "qwen3_5": ("qwen3_5_text", _MLP | _DELTA),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _DELTA | _EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 24},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA
        | _EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4_small": (
        "gemma4_text",
        _GEMMA
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": LLAMA["vocab_size"]},
    ),
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
_VISION |= {"num_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
_VISION |= {"out_hidden_size": 72, "patch_size": 2, "position_embedding_size": 4}


def tiny_extended(folder, kind, *, seed=0, dtype=torch.bfloat16, multimodal=False, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    model_type, own = EXTENDED[kind]
    text = deepcopy(_COMMON | own | settings)  # transformers edits what it is given.
    torch.manual_seed(seed)
    if multimodal:
        outer = model_type.removesuffix("_text")
        config = AutoConfig.for_model(outer, text_config=text, vision_config=_VISION)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **text))
    # As initialised, a model hardly looks at its context, and every gain is 1.
    for name, weight in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            weight.normal_(-1, 1)
        elif name.endswith("q_norm.weight") and model_type == "gemma4_text":
            weight.normal_(0.3, 0.05)  # Its scores are not divided.
        elif weight.ndim > 1:
            weight.normal_(0, 1.3 / weight.shape[-1] ** 0.5)
        else:
            weight.add_(0.2 * torch.randn(weight.shape))
    model.to(dtype).save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


def quantise_fp8(folder, block=(16, 32), suffix="_scale_inv"):
    """Store the layers' projections as FP8, and give what they now stand for, in bfloat16.

    In `block`, None is the whole of that dimension.
    """
    meant = {}

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            matrix = tensors[name].float()
            rows, columns = (own or whole for own, whole in zip(block, matrix.shape, strict=True))
            blocks = [
                [each.abs().max() for each in r.split(columns, 1)] for r in matrix.split(rows)
            ]
            scales = torch.tensor(blocks) / 448
            spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            spread = spread[: len(matrix), : matrix.shape[1]]
            tensors[name] = (matrix / spread).to(torch.float8_e4m3fn)
            tensors[name + suffix] = scales.squeeze() if scales.numel() == 1 else scales
            meant[name] = (tensors[name].float() * spread).bfloat16()

    edit_tensors(folder, quantise)
    if all(block):
        settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        edit_config(folder, quantization_config=settings | {"weight_block_size": list(block)})
    return meant
