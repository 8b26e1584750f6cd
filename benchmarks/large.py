"""Peak memory and decode speed of a model with the shape of Qwen3-1.7B and random weights.

python benchmarks/large.py [--weights int8]

It writes 3.4 GB to a temporary folder, and fails if memory passes its limit.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import sys
import tempfile
from math import prod
from pathlib import Path
from statistics import median

import torch
from limits import decode_bytes, rate, read_probe
from safetensors.torch import save_file
from serving import MODEL

import tenuto
from tenuto.models.fused import Weights
from tenuto.models.fused.config import architecture, language_model
from tenuto.models.hub import find_folder

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
# The prompt and a reply fill nine tenths of the budget.
BUDGET, PROMPT, REPLY_TOKENS, ROUNDS = 64 << 20, " word" * 470, 12, 5
ALLOWED = 1.3


def write_checkpoint(folder):
    """A shard for each layer, and one for the rest. The tokenizer is a small model's."""
    family, config, _ = language_model(CONFIG)
    shape, index = architecture(family, config, tensors=1000), {}
    noise = (torch.randn((1 << 20) + 7) * 0.02).bfloat16()

    def weight(size):
        if len(size) == 1:
            return torch.ones(size, dtype=torch.bfloat16)
        start = int(torch.randint(len(noise), ()))
        return noise.roll(start).repeat(prod(size) // len(noise) + 1)[: prod(size)].view(size)

    for layer, roles in enumerate([shape.roles(0)] * shape.layers + [("embedding", "final_norm")]):
        names = {role: f"model.{family.names[role].format(layer)}.weight" for role in roles}
        shard = f"model-{layer}.safetensors"
        save_file({name: weight(shape.shape(role)) for role, name in names.items()}, folder / shard)
        index |= dict.fromkeys(names.values(), shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for path in find_folder(MODEL).glob("tokenizer*"):
        shutil.copy(path, folder)


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(folder, weights):
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print("Loading it, and reading a prompt", file=sys.stderr)
    with tenuto.Engine(folder, memory=BUDGET, weights=weights, device="cpu") as engine:

        def reply():
            """After the first, the prompt is cached, so each token takes one decode step."""
            session = engine.session()
            answer = session.send(PROMPT, max_tokens=REPLY_TOKENS, temperature=0, ignore_eos=True)
            session.delete()
            return answer

        context = reply().usage.prompt_tokens
        peak = peak_bytes()
        ratio = (peak - BUDGET) / size
        step, read = decode_bytes(Weights(folder), weights, context), read_probe()
        rounds = [(rate(*read), rate(step * REPLY_TOKENS, reply, 1)) for _ in range(ROUNDS)]
    bandwidth, decode = map(median, zip(*rounds, strict=True))
    threads, tokens = torch.get_num_threads(), decode * 1e9 / step
    print(f"Qwen3-1.7B's shape, weights={weights}, {context} tokens, {threads} threads")
    print(f"checkpoint  {size / 1e9:6.2f} GB, with a budget of {BUDGET / 1e9:.2f} GB")
    print(f"peak memory {peak / 1e9:6.2f} GB: the budget and {ratio:.2f}x the checkpoint")
    print(f"read        {bandwidth:6.1f} GB/s")
    print(f"decode      {decode:6.1f} GB/s: {decode / bandwidth:.0%} of it, {tokens:.1f} tokens/s")
    if ratio > ALLOWED:
        sys.exit(f"The peak is more than the budget and {ALLOWED}x the checkpoint.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", choices=["auto", "int8"], default="auto")
    weights = parser.parse_args().weights
    with tempfile.TemporaryDirectory() as name:
        print(f"Writing the model to {name}", file=sys.stderr)
        # In a process of its own, so that this one's peak is the engine's.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_checkpoint, [Path(name)])
        measure(Path(name), weights)


if __name__ == "__main__":
    main()
