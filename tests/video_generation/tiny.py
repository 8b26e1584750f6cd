"""Wan with tiny random weights, saved as diffusers and Self-Forcing's trainer save the real one."""

import json
import re

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from transformers import UMT5Config, UMT5EncoderModel

from tests.dreamzero.checkpoints import tokenizer

POSITIONS = 24
"""In the rotary table. The real one has 1,024, which a long video passes too."""

# From diffusers' names to those of Wan's own code.
_NAMES = [
    (r"^scale_shift_table", "head.modulation"),
    (r"^proj_out", "head.head"),
    (r"condition_embedder\.(time|text)_embedder\.linear_1", r"\1_embedding.0"),
    (r"condition_embedder\.(time|text)_embedder\.linear_2", r"\1_embedding.2"),
    (r"condition_embedder\.time_proj", "time_projection.1"),
    (r"scale_shift_table", "modulation"),
    (r"attn1", "self_attn"),
    (r"attn2", "cross_attn"),
    (r"to_out\.0", "o"),
    (r"to_([qkv])", r"\1"),
    (r"net\.0\.proj", "0"),
    (r"net\.2", "2"),
    (r"norm2", "norm3"),
]


def transformer(seed=0, layers=2):
    torch.manual_seed(seed)
    model = WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        text_dim=16,
        freq_dim=16,
        ffn_dim=32,
        num_layers=layers,
        rope_max_seq_len=POSITIONS,
    ).requires_grad_(False)
    for name, weight in model.named_parameters():
        # As they start, attention is nearly even and barely counts, which would hide mistakes.
        if "norm" in name or "scale_shift_table" in name:
            weight += torch.rand_like(weight)
        elif "text_embedder" in name:
            weight *= 4
    return model.eval()


def write_wan(folder, pipeline="WanPipeline"):
    transformer().save_pretrained(folder / "transformer")
    AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=0).save_pretrained(
        folder / "vae"
    )
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    UMT5EncoderModel(UMT5Config(vocab_size=128, **sizes)).save_pretrained(folder / "text_encoder")
    (folder / "tokenizer").mkdir()
    tokenizer().save(str(folder / "tokenizer" / "tokenizer.json"))
    (folder / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
    return folder


def original_name(name):
    for pattern, replacement in _NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def write_generator(path, model, entry="generator_ema", prefix="model._fsdp_wrapped_module."):
    tensors = {prefix + original_name(name): each for name, each in model.state_dict().items()}
    torch.save({entry: tensors}, path)
    return path
