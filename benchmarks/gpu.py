"""tenuto against the limits of one GPU, on random weights. `python -m tests.gpu` runs it."""

import json
import math
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import save_file

import tenuto
from tenuto.kernels.cuda.graphs import Pass
from tenuto.kernels.cuda.runner import CudaRunner
from tests.tiny_models import FAMILIES, LLAMA, write_byte_tokenizer

QWEN3_8B = {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "seed": 1, "ignore_eos": True}


class Size(NamedTuple):
    config: dict
    memory: str
    batches: tuple[int, ...]
    context: int
    reply: int
    prompt: int
    repeats: int


FULL = Size(QWEN3_8B, "32GiB", (1, 8, 32, 128, 256), 512, 128, 2048, 7)
TINY = Size({"num_hidden_layers": 1, "vocab_size": 300}, "1MiB", (2,), 4, 3, 4, 1)

_rng = random.Random(0)


def run(size):
    """Print the figures, and say whether the bits were the same."""
    config = LLAMA | FAMILIES["qwen3"] | size.config
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config)
        start = time.perf_counter()
        with tenuto.Engine(folder, device="cuda", memory=size.memory) as engine:
            print(f"Loaded, compiled and captured in {time.perf_counter() - start:.0f} s")
            is_same = same_bits(engine, size)
            report_decoding(engine, config, size)
            report_prompt(engine, config, size)
    return is_same


def same_bits(engine, size):
    prompt = tokens(size.context + 77)
    others = [tokens(_rng.randrange(1, size.context)) for _ in range(size.batches[-1] - 1)]
    options = SAMPLED | {"max_tokens": size.reply}

    def last_reply(tenant, *prompts):
        turns = [(engine.session(tenant=tenant, raw=True), each) for each in prompts]
        replies = engine.send_all(turns, **options)
        for session, _ in turns:
            session.delete()
        return replies[-1]

    # Tenants share no cached prefix.
    alone, crowded = last_reply("a", prompt), last_reply("b", *others, prompt)
    cached = last_reply("b", prompt)
    assert cached.usage.cached_tokens and not crowded.usage.cached_tokens
    with tempfile.TemporaryDirectory() as folder:
        with engine.session(tenant="c", raw=True) as session:
            session.send(prompt[:-9], max_tokens=0)
            session.save(f"{folder}/saved")
        with engine.load(f"{folder}/saved", tenant="d") as session:
            resumed = session.send(prompt[-9:], **options)
    cases = {f"among {len(others) + 1}": crowded, "from the cache": cached, "resumed": resumed}
    for name, reply in cases.items():
        equal = sum(a == b for a, b in zip(alone.logprobs, reply.logprobs, strict=True))
        print(f"Alone and {name}: {equal} of {size.reply} logprobs are equal")
    return all(reply.logprobs == alone.logprobs for reply in cases.values())


def report_decoding(engine, config, size):
    bandwidth = copy_bandwidth(min(2**29, config["hidden_size"] ** 3), size.repeats)
    print(f"A copy reads and writes {bandwidth / 1e12:.2f} TB/s")
    print(f"Decoding with top-p after {size.context} tokens")
    print("sequences  ms a step  in kernels  ratio  tokens/s  of the copy's rate")
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    weights = 2 * (layers * layer_weights(config) + config["vocab_size"] * hidden)
    kv = 4 * layers * config["num_key_value_heads"] * config["head_dim"]
    for batch in size.batches:
        step, kernels = decode_step(engine, batch, size)
        share = (weights + batch * kv * (size.context + size.reply / 2)) / step / bandwidth
        times = f"{step * 1e3:10.2f} {kernels * 1e3:11.2f} {step / kernels:6.2f}"
        print(f"{batch:9} {times} {batch / step:9.0f} {share:19.0%}", flush=True)


def copy_bandwidth(numbers, repeats):
    source, target = torch.randn(2, numbers, device="cuda")
    return 2 * source.nbytes / seconds_on_gpu(lambda: target.copy_(source), repeats)


def decode_step(engine, batch, size):
    """The mean seconds from one full step to the next, and those of the middle one's graph."""
    sessions = [engine.session(raw=True) for _ in range(batch)]
    engine.send_all([(each, tokens(size.context)) for each in sessions], max_tokens=0)
    starts, kernels, forward, run_pass = [], [], CudaRunner.forward, Pass.run

    def timed_forward(runner, segments):
        if len(segments) == batch:
            starts.append(time.perf_counter())
        return forward(runner, segments)

    def repeated_pass(current):
        if len(starts) >= size.reply // 2 and not kernels:
            kernels.append(seconds_on_gpu(lambda: run_pass(current), size.repeats))
        run_pass(current)

    def decode():
        starts.clear()
        forks = [each.fork() for each in sessions]
        with patch.object(CudaRunner, "forward", timed_forward):
            engine.send_all([(each, tokens(1)) for each in forks], max_tokens=size.reply, **SAMPLED)
        for each in forks:
            each.delete()

    with patch.object(Pass, "run", repeated_pass):
        decode()
    decode()
    for each in sessions:
        each.delete()
    # The second step is launched at once, since nothing is waited for before it.
    steady = starts[2:] if len(starts) > 3 else starts
    return (steady[-1] - steady[0]) / (len(steady) - 1), kernels[0]


def report_prompt(engine, config, size):
    """Both sides run as long, and in turn, since a GPU slows down as it warms."""
    layers, length = config["num_hidden_layers"], size.prompt
    products = 2 * length * layers * layer_weights(config)
    attention = 2 * length**2 * layers * config["num_attention_heads"] * config["head_dim"]
    pairs = [(drawn(length, inputs), drawn(outputs, inputs)) for outputs, inputs in stacks(config)]

    def multiply():
        for x, weight in pairs * layers:
            x @ weight.T

    def read():
        with engine.session(raw=True) as session:
            prompt, start = tokens(length), time.perf_counter()
            session.send(prompt, max_tokens=1, **SAMPLED)
            return time.perf_counter() - start

    rounds = [(read(), seconds_on_gpu(multiply, 1)) for _ in range(size.repeats)]
    ours, theirs = map(median, zip(*rounds, strict=True))
    rate, limit = (products + attention) / ours, products / theirs
    print(f"A prompt of {length} takes {ours * 1e3:.1f} ms: {rate / 1e12:.0f} TFLOP/s,", end=" ")
    print(f"{rate / limit:.0%} of cuBLAS's {limit / 1e12:.0f} on the same matrices")


def seconds_on_gpu(action, repeats):
    """A first run keeps the GPU busy meanwhile, so that launching does not count."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    action()
    start.record()
    for _ in range(repeats):
        action()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / repeats


def tokens(count):
    return _rng.choices(range(3, 259), k=count)


def drawn(outputs, inputs, gain=1.0):
    return (torch.randn(outputs, inputs, device="cuda") * (gain / inputs**0.5)).bfloat16()


def stacks(config):
    """The outputs and inputs of a layer's products, where those of one input are one matrix."""
    hidden, ffn, head_dim = (config[k] for k in ("hidden_size", "intermediate_size", "head_dim"))
    queries, keys = (config[k] * head_dim for k in ("num_attention_heads", "num_key_value_heads"))
    return (queries + 2 * keys, hidden), (hidden, queries), (2 * ffn, hidden), (hidden, ffn)


def layer_weights(config):
    return sum(map(math.prod, stacks(config)))


def write_checkpoint(folder, config):
    """Drawn on the GPU. The head is sharp, so that top-p keeps few tokens, as after training."""
    (qkv, hidden), (_, queries), _, (_, ffn) = stacks(config)
    keys, vocab, head_dim = (qkv - queries) // 2, config["vocab_size"], config["head_dim"]
    torch.manual_seed(0)
    weights = {"model.embed_tokens": drawn(vocab, hidden, 4.0), "model.norm": torch.ones(hidden)}
    weights["lm_head"] = drawn(vocab, hidden, 4.0)
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": torch.ones(hidden),
            "self_attn.q_proj": drawn(queries, hidden),
            "self_attn.k_proj": drawn(keys, hidden),
            "self_attn.v_proj": drawn(keys, hidden),
            "self_attn.q_norm": torch.ones(head_dim),
            "self_attn.k_norm": torch.ones(head_dim),
            "self_attn.o_proj": drawn(hidden, queries),
            "post_attention_layernorm": torch.ones(hidden),
            "mlp.gate_proj": drawn(ffn, hidden),
            "mlp.up_proj": drawn(ffn, hidden),
            "mlp.down_proj": drawn(hidden, ffn),
        }
        weights |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    tensors = {f"{name}.weight": value.cpu().bfloat16() for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    write_tokenizer(folder, vocab)


def write_tokenizer(folder, vocab):
    write_byte_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    symbols = tokenizer["model"]["vocab"]
    symbols |= {f"Ġw{token}": token for token in range(len(symbols), vocab)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
