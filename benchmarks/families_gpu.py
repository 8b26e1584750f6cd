"""Models with experts, DeltaNet or Gemma 4's layers on one GPU, at their published sizes.

The weights are random, and drawn on the GPU as they are read. `python -m tests.gpu` runs it.
"""

import gc
import json
import math
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

import tenuto
from benchmarks import gpu
from tenuto.kernels.roles import EXPERTS, Scaled
from tenuto.memory.devices import free_bytes
from tenuto.models.fused import Weights, checkpoint

_COMMON = {"max_position_embeddings": 40960, "dtype": "bfloat16", "eos_token_id": 2}
QWEN3 = _COMMON | {
    "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "vocab_size": 151936,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}  # fmt: skip
QWEN3_5 = _COMMON | {
    "model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "hidden_size": 2048,
    "vocab_size": 248320, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
    "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
GEMMA4 = _COMMON | {
    "model_type": "gemma4_text", "num_hidden_layers": 30, "hidden_size": 2816, "vocab_size": 262144,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 1024,
    "num_global_key_value_heads": 2, "global_head_dim": 512, "attention_k_eq_v": True,
    "intermediate_size": 2112, "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
    "moe_intermediate_size": 704, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0,
}  # fmt: skip
MODELS = {
    "Qwen3-30B-A3B": (QWEN3, False),
    "Qwen3.5-35B-A3B, FP8 experts": (QWEN3_5, True),
    "Gemma 4 26B-A4B": (GEMMA4, False),
}
SIZE = gpu.Size({}, "12GiB", (1, 32), 512, 64, 2048, 3)


@contextmanager
def drawn_as_read(config, fp8):
    """Gives a folder that meanwhile loads as a checkpoint."""

    def draw(weights, role, layer, *, bias=False):
        sizes = weights.architecture.shape(role, layer)
        if len(sizes) == 1:
            # Gemma 4 does not divide its scores, and trained models have small gains there.
            return torch.full(sizes, 0.1 if role == "query_norm" else 1.0, device="cuda")
        noise = torch.randn(sizes, device="cuda", dtype=torch.bfloat16)
        if fp8 and role in EXPERTS:
            scales = torch.full((sizes[0], *(-(-n // 128) for n in sizes[1:])), sizes[2] ** -0.5)
            return Scaled(noise.to(torch.float8_e4m3fn), scales, (128, 128))
        # Tokens stay apart, and so choose different experts, as they do after training.
        if role == "embedding" and not weights.architecture.tied:
            return noise.mul_(8)
        return noise.mul_((4 if role in ("head", "embedding") else 1) / sizes[-1] ** 0.5)

    names = dict.fromkeys(map(str, range(10_000)))
    with (
        tempfile.TemporaryDirectory() as name,
        patch.object(checkpoint, "locate_tensors", return_value=names),
        patch.multiple(Weights, _check_names=lambda *_, **__: None, read_stored=draw),
    ):
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").touch()
        gpu.write_tokenizer(folder, config["vocab_size"])
        yield folder


def token_bytes(shape, fp8):
    """The matrices that one token reads."""
    total = 2 * shape.vocab_size * shape.hidden
    for role, layer in shape.linears:
        count, *sizes = shape.shape(role, layer)
        is_expert = role in EXPERTS
        used = shape.experts.chosen if is_expert else count
        total += used * math.prod(sizes) * (1 if fp8 and is_expert else 2)
    return total


def prompt_seconds(engine, size):
    with engine.session(raw=True) as session:
        prompt, start = gpu.tokens(size.prompt), time.perf_counter()
        session.send(prompt, max_tokens=1, **gpu.SAMPLED)
        return time.perf_counter() - start


def measure(config, fp8, size=SIZE):
    with (
        drawn_as_read(config, fp8) as folder,
        tenuto.Engine(folder, device="cuda", memory=size.memory) as engine,
    ):
        is_same = gpu.same_bits(engine, size)
        for batch in size.batches:
            step, kernels = gpu.decode_step(engine, batch, size)
            print(f"{batch} at once: {step * 1e3:.2f} ms a step, {kernels * 1e3:.2f} in", end=" ")
            print(f"kernels, {batch / step:.0f} tokens/s")
            if batch == 1:
                read = token_bytes(Weights(folder).architecture, fp8)
                print(f"  which reads weights at {read / step / 1e12:.2f} TB/s")
        seconds = min(prompt_seconds(engine, size) for _ in range(size.repeats))
        print(f"A prompt of {size.prompt} takes {seconds * 1e3:.1f} ms", flush=True)
    return is_same


def run():
    """Print the figures, and say whether the bits were the same."""
    passed = True
    for name, (config, fp8) in MODELS.items():
        gc.collect()
        if free_bytes(torch.device("cuda")) < 75 * 2**30:
            print(f"{name}: skipped, since it needs 75 GiB free")
            continue
        print(name)
        passed &= measure(config, fp8)
    return passed
