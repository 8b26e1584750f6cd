"""How near the decoder comes to this machine's limits, both measured in the same run.

python benchmarks/limits.py [MODEL] [--weights auto int8 int4]
"""

import argparse
import time
from math import prod
from statistics import median

import torch
from rich.console import Console
from rich.progress import track

from tenuto.kernels.batch import Segment
from tenuto.kernels.cpu.packing import narrowest, reserve
from tenuto.kernels.cpu.weights import rounded_matrix
from tenuto.kernels.quantised import Quantised
from tenuto.kernels.roles import EXPERTS
from tenuto.memory.layout import PAGE_TOKENS, Arena
from tenuto.models.fused import Weights, load_decoder
from tenuto.models.gguf.file import GGUFFile
from tenuto.models.gguf.weights import GGUFWeights
from tenuto.models.hub import find_model

CONTEXT, ROUNDS, MATRIX_SIZE = 512, 9, 2048


def rate(amount, call, repeats):
    """Billions of `amount` a second, in the median call."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    time.sleep(0.03)  # PyTorch's threads spin for a while, on the cores of whatever comes next.
    return amount / median(times) / 1e9


def weights_in(shape, *roles):
    return sum(prod(shape.shape(role)) for role in roles)


def prefill_flops(shape):
    """Only the work that is done: in the last layer, one token goes past the projections."""
    projections = weights_in(shape, "query", "key", "value")
    rest = weights_in(shape, "output", "gate", "up", "down")
    per_key = 2 * shape.heads * shape.head_dim
    full_layer = CONTEXT * (projections + rest + per_key * (CONTEXT + 1) // 2)
    last_layer = CONTEXT * projections + rest + per_key * CONTEXT
    return 2 * ((shape.layers - 1) * full_layer + last_layer + weights_in(shape, "head"))


def open_checkpoint(model):
    path = find_model(model)
    return GGUFWeights(GGUFFile(path)) if path.is_file() else Weights(path)


def matrix_bytes(checkpoint, weights, role, layer):
    """A quantised one counts as in a GGUF file. The kernels' layouts take up to 3% more."""
    matrix = rounded_matrix(checkpoint.read, checkpoint.read_stored, weights, role, layer)
    if isinstance(matrix, Quantised):
        return matrix.data.numel()
    return matrix.numel() * narrowest(matrix).itemsize


def decode_bytes(checkpoint, weights, context):
    """What one step reads: the matrices that a token uses, float16 keys and values, and a slot."""
    shape, active = checkpoint.architecture, 0
    for role, layer in (*shape.linears, ("embedding" if shape.tied else "head", 0)):
        share = shape.experts.chosen / shape.experts.count if role in EXPERTS else 1
        active += share * matrix_bytes(checkpoint, weights, role, layer)
    kv_bytes = sum(
        4
        * group.kv_heads
        * group.head_dim
        * len(group.layers)
        * min(context, group.window or context)
        for group in shape.groups
    )
    slot_bytes = 4 * prod(shape.delta_net.slot_shape) if shape.delta_net else 0
    return active + kv_bytes + slot_bytes


def decoder_probes(model, weights):
    checkpoint = open_checkpoint(model)
    shape = checkpoint.architecture
    decoder, _ = load_decoder(checkpoint, kv_dtype=torch.float16, weights=weights)
    tables = [list(range(CONTEXT // PAGE_TOKENS + 1))] * len(decoder.cache_groups)
    arenas = [Arena(group, len(tables[0])) for group in decoder.cache_groups]
    prompt = [Segment([7 * i % shape.vocab_size for i in range(CONTEXT)], 0, tables, True)]
    following = [Segment([1], CONTEXT, tables, True)]

    step_bytes = decode_bytes(checkpoint, weights, CONTEXT)
    return {
        f"prefill, {weights}": (prefill_flops(shape), lambda: decoder.step(arenas, prompt), 1),
        f"decode, {weights}": (step_bytes, lambda: decoder.step(arenas, following), 15),
    }


def read_probe():
    memory = torch.from_numpy(reserve(1 << 30)).view(torch.float32).fill_(1)
    return memory.nbytes, memory.sum, 3


def machine_probes():
    """PyTorch has two float32 multiplies, and which is the faster depends on the CPU."""
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE)
    probes = {
        "read": read_probe(),
        "matmul": (2 * MATRIX_SIZE**3, lambda: matrix @ matrix, 3),
    }
    if torch.backends.mkldnn.is_available():
        blocked, linear = matrix.to_mkldnn(), torch.nn.functional.linear
        probes["matmul, oneDNN"] = (2 * MATRIX_SIZE**3, lambda: linear(blocked, blocked), 3)
    return probes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["auto"], choices=["auto", "int8", "int4"])
    given, probes = parser.parse_args(), machine_probes()
    for weights in given.weights:
        probes |= decoder_probes(given.model, weights)
    rounds = [
        {name: rate(*probe) for name, probe in probes.items()}
        for _ in track(range(ROUNDS), "Measuring", console=Console(stderr=True), auto_refresh=False)
    ]
    rates = {name: median(measured[name] for measured in rounds) for name in probes}
    limits = {
        "decode": rates["read"],
        "prefill": max(value for name, value in rates.items() if name.startswith("matmul")),
    }
    print(f"{given.model}, {CONTEXT} tokens, {torch.get_num_threads()} threads, median of {ROUNDS}")
    for name, value in rates.items():
        kind = name.split(",")[0]
        line = f"{name:16}{value:7.1f} {'GB/s' if kind in ('read', 'decode') else 'GFLOP/s':8}"
        if kind in limits:
            tokens = (CONTEXT if kind == "prefill" else 1) * value * 1e9 / probes[name][0]
            line += f"{value / limits[kind]:5.0%} of the limit {tokens:7.0f} tokens/s"
        print(line)


if __name__ == "__main__":
    main()
