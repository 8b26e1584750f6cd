"""Tiny random checkpoints of architectures that take the general path, and adapters for any."""

import json

import torch

from tests.tiny_models import LLAMA, write_byte_tokenizer

TOKENS = {key: LLAMA[key] for key in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")}
SMALL = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2}
ATTENDING = SMALL | {
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
ARCHITECTURES = {
    "gpt2": SMALL | {"num_attention_heads": 4, "max_position_embeddings": 2048},
    # Sliding and full layers, and a cap on attention scores.
    "gemma2": ATTENDING | {"head_dim": 8, "sliding_window": 40, "attn_logit_softcapping": 0.5},
    # Experts, and keys and values of different shapes.
    "deepseek_v3": ATTENDING
    | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 12}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"n_group": 1, "topk_group": 1},
    "mamba": SMALL | {"state_size": 4},
    "lfm2": ATTENDING | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    # Attention and a recurrence in each layer.
    "falcon_h1": ATTENDING
    | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16},
    # Attention beside a recurrence that continues only one token at a time.
    "jamba": ATTENDING
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4}
    | {"use_mamba_kernels": False},
    # State that it keeps on its own layers.
    "recurrent_gemma": ATTENDING | {"num_hidden_layers": 3, "lru_width": 32},
    # A cache that is a list of tensors.
    "rwkv": SMALL,
    # No cache at all.
    "openai-gpt": SMALL | {"num_attention_heads": 4, "max_position_embeddings": 2048},
}


def tiny_general(folder, kind, *, seed=0, dtype=torch.float32, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **ARCHITECTURES.get(kind, ATTENDING) | settings)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    # As initialised, a model hardly looks at its context, and a wrong cache would pass.
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not any(word in name for word in ("A_log", "time_mix")):
            weight.normal_(0, 0.5 if "conv1d" in name or "conv.conv" in name else 0.25)
    model.to(dtype).save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def transformers_model(folder):
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def save_adapter(model_folder, folder, *, seed=0, **settings):
    """Have PEFT make and save a random adapter, and give its model."""
    from peft import LoraConfig, get_peft_model

    base = transformers_model(model_folder)
    torch.manual_seed(seed)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    model = get_peft_model(base, LoraConfig(**settings)).eval()
    model.save_pretrained(folder)
    return model


def assert_follows(reference, chat, reply, tolerance=2e-4):
    """`reply`, the chat's last and a greedy one, is what `reference` gives with no cache."""
    tokens = torch.tensor(chat.view("tokens").tolist())
    count = len(reply.token_ids)
    assert tokens[-count:].tolist() == reply.token_ids
    with torch.no_grad():
        logits = reference(input_ids=tokens[None, :-1], use_cache=False).logits[0, -count:]
    expected = logits.float().log_softmax(-1)
    chosen = expected[range(count), reply.token_ids]
    torch.testing.assert_close(torch.tensor(reply.logprobs), chosen, atol=tolerance, rtol=0)
    torch.testing.assert_close(chosen, expected.max(-1).values, atol=tolerance, rtol=0)
