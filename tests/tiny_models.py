"""Small random checkpoints in Hugging Face's layout, quick enough to build in any test."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(SPECIAL_TOKENS) + 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


# What each family's config.json has beside Llama's, in the keys of its published checkpoints.
FAMILIES = {
    "llama": {},
    "mistral": {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": 40,
    },
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "use_sliding_window": False,
        "sliding_window": 40,
        "max_window_layers": 1,
    },
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "head_dim": 32,
        "sliding_window": None,
        "tie_word_embeddings": True,
    },
    "gemma3": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 32,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 24,
        "rope_local_base_freq": 100.0,
        "sliding_window": 40,
        "sliding_window_pattern": 2,
    },
}


def tiny_checkpoint(folder, family, *, seed=0, dtype=torch.bfloat16, **config):
    """Write a model with a ChatML tokenizer of one token a byte; `config` overrides config.json."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = LLAMA | FAMILIES[family] | {"dtype": str(dtype).removeprefix("torch.")} | config
    (folder / "config.json").write_text(json.dumps(config))
    weights = _llama_weights(config, seed)
    _add_family_weights(weights, config, seed)
    tensors = {name: value.to(dtype) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_byte_tokenizer(folder)
    return folder


def tiny_llama(folder, **options):
    return tiny_checkpoint(folder, "llama", **options)


def write_byte_tokenizer(folder):
    symbols = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL_TOKENS, strict=True))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _llama_weights(config, seed):
    """Every layer keeps unit variance or more, so that the logits depend on the whole context."""
    generator = torch.Generator().manual_seed(seed)
    hidden, ffn, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim") or hidden // heads

    def matrix(outputs, inputs, gain=1.0):
        return torch.randn(outputs, inputs, generator=generator) * gain / inputs**0.5

    def norm():
        return 1 + 0.2 * torch.randn(hidden, generator=generator)

    weights = {"model.embed_tokens": matrix(vocab, hidden, 2.0), "model.norm": norm()}
    if not config["tie_word_embeddings"]:
        weights["lm_head"] = matrix(vocab, hidden, 2.0)
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(heads * head_dim, hidden, 1.5),
            "self_attn.k_proj": matrix(kv_heads * head_dim, hidden, 1.5),
            "self_attn.v_proj": matrix(kv_heads * head_dim, hidden),
            "self_attn.o_proj": matrix(hidden, heads * head_dim),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(ffn, hidden),
            "mlp.up_proj": matrix(ffn, hidden),
            "mlp.down_proj": matrix(hidden, ffn),
        }
        weights |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    return {f"{name}.weight": value for name, value in weights.items()}


def _add_family_weights(weights, config, seed):
    generator, family = torch.Generator().manual_seed(seed + 1), config["model_type"]
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    biased = ["q", "k", "v"] if family == "qwen2" else []
    biased += ["q", "k", "v", "o"] if config.get("attention_bias") else []
    biased += ["gate", "up", "down"] if config.get("mlp_bias") else []
    for name, matrix in list(weights.items()):
        if name.endswith(tuple(f".{role}_proj.weight" for role in biased)):
            bias = 0.5 * torch.randn(len(matrix), generator=generator)
            weights[name.replace(".weight", ".bias")] = bias
    norms = {}
    if family in ("qwen3", "gemma3_text"):
        norms |= {f"self_attn.{role}_norm": head_dim for role in "qk"}
    if family == "gemma3_text":
        norms |= {f"{at}_feedforward_layernorm": config["hidden_size"] for at in ("pre", "post")}
    for index in range(config["num_hidden_layers"]):
        for name, width in norms.items():
            gain = 1.2 + 0.2 * torch.randn(width, generator=generator)
            weights[f"model.layers.{index}.{name}.weight"] = gain
    if family == "gemma3_text":  # Its norms add 1 to their weights.
        weights |= {name: gain - 1 for name, gain in weights.items() if "norm" in name}
