"""A small random SmolVLM in Hugging Face's layout, which transformers loads too."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.tiny_models import LLAMA, tiny_llama

IMAGE_TOKENS = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
"""Their ids follow the bytes'."""
TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.content is string %} {{ message.content }}{% else %}"
    "{% if message.content[0].type != 'image' %} {% endif %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}


def tiny_smolvlm(folder, *, seed=0, scale_factor=2, text=None, **vision):
    """One token a byte and, by default, 16 an image. `text` and `vision` override the configs."""
    first = LLAMA["vocab_size"]
    text = {"vocab_size": first + len(IMAGE_TOKENS), "eos_token_id": first + 3} | (text or {})
    folder = Path(tiny_llama(folder, seed=seed, dtype=torch.float32, **text))
    text, vision = json.loads((folder / "config.json").read_text()), VISION | vision
    weights = {
        name.replace("model.", "model.text_model.", 1): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    weights |= _tower_weights(vision, scale_factor, text["hidden_size"], seed)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(IMAGE_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    side = vision["image_size"]
    files = {
        "config": {
            "architectures": ["SmolVLMForConditionalGeneration"],
            "model_type": "smolvlm",
            "image_token_id": first + 2,
            "pad_token_id": 0,
            "scale_factor": scale_factor,
            "tie_word_embeddings": False,
            "text_config": text,
            "vision_config": vision,
        },
        "generation_config": {"eos_token_id": first + 3, "pad_token_id": 0},
        "tokenizer_config": json.loads((folder / "tokenizer_config.json").read_text())
        | {"chat_template": TEMPLATE, "eos_token": "<end_of_utterance>"},
        "processor_config": {"image_seq_len": (side // vision["patch_size"] // scale_factor) ** 2},
        "preprocessor_config": {
            "image_processor_type": "SmolVLMImageProcessor",
            "image_mean": [0.5, 0.4, 0.3],
            "image_std": [0.5, 0.25, 0.3],
            "size": {"longest_edge": 4 * side},
            "max_image_size": {"longest_edge": side},
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _tower_weights(vision, scale_factor, features, seed):
    generator = torch.Generator().manual_seed(seed + 1)
    hidden, ffn, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    shapes = {"embeddings.patch_embedding": (hidden, 3, patch, patch), "post_layernorm": (hidden,)}
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    layer |= {"mlp.fc1": (ffn, hidden), "mlp.fc2": (hidden, ffn)}
    layer |= {"layer_norm1": (hidden,), "layer_norm2": (hidden,)}
    for i in range(vision["num_hidden_layers"]):
        shapes |= {f"encoder.layers.{i}.{name}": shape for name, shape in layer.items()}

    def weight(*shape):
        noise = torch.randn(shape, generator=generator)
        return 1 + 0.2 * noise if len(shape) == 1 else 1.5 * noise / noise[0].numel() ** 0.5

    patches = (vision["image_size"] // patch) ** 2
    weights = {"vision_model.embeddings.position_embedding.weight": 4 * weight(patches, hidden)}
    weights["connector.modality_projection.proj.weight"] = weight(
        features, hidden * scale_factor**2
    )
    for name, shape in shapes.items():
        weights[f"vision_model.{name}.weight"] = weight(*shape)
        weights[f"vision_model.{name}.bias"] = weight(shape[0]) - 1
    return {f"model.{name}": tensor for name, tensor in weights.items()}
