"""Compiles the kernels for real GPUs, without one: python -m tests.gpu.compiling [--all]

A runner starts on the simulator, and each of its launches is compiled instead of run.
"""

import os
import runpy
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import TestCase
from unittest.mock import patch

os.environ.update(TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1")

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import tenuto
from tenuto.kernels.architecture import Architecture, DeltaNet, Experts, Rope
from tenuto.kernels.batch import Carry, Segment
from tenuto.kernels.cuda import graphs
from tenuto.kernels.cuda.decoder import CudaDecoder
from tenuto.kernels.cuda.launch import compiling, launch
from tenuto.kernels.roles import Scaled
from tenuto.kernels.sampling import SamplingParams
from tenuto.memory.slab import device_arenas
from tests.gpu import simulator
from tests.gpu.simulator import GPU, launching, simulated_gpu

# By its path, since its package would import diffusers, which takes longer than it does.
triton_norms = SimpleNamespace(
    **runpy.run_path(f"{tenuto.__path__[0]}/models/dreamzero/triton_norms.py")
)

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
"""What a program may have. Code for sm_80 also runs on sm_86 and sm_89, which have the least."""

LLAMA = Architecture(1, 256, 512, 8, 2, 128, 1008, 4096, 1e-6, Rope(1e4), tied=True)
GEMMA = replace(LLAMA, head_norms=True, branch_norms=True, activation="gelu_tanh")
# No family has all this, but one model is quicker to compile than several.
EVERYTHING = replace(
    GEMMA,
    layers=2,
    rope=Rope(1e4, width=32),
    delta_net=DeltaNet((0,), 1, 2, 128, 128, 4),
    experts=Experts((0, 1), 16, 2, 128, shared="normed"),
    layer_inputs=64,
    logit_cap=30.0,
    **dict.fromkeys(("attention_gate", "value_norm", "keys_as_values", "layer_scales"), True),
)
CASES = [(EVERYTHING, torch.bfloat16, torch.float16)]
TOKENS = (16,)
if "--all" in sys.argv:
    CASES += [(replace(LLAMA, head_dim=n), torch.float32, torch.float32) for n in (256, 128, 64)]
    WIDE = replace(GEMMA, head_dim=256, ffn=12288, vocab_size=2**16)
    CASES += [(WIDE, torch.bfloat16, torch.float16)]
    CASES += [(replace(LLAMA, head_dim=64), torch.float16, torch.float16)]
    gated = replace(EVERYTHING.experts, shared="gated")
    wide = replace(EVERYTHING, layers=3, experts=gated, full_heads=(1, 512), shared_kv_layers=1)
    CASES += [(wide, torch.bfloat16, dtype) for dtype in (torch.float16, torch.float32)]
    TOKENS = graphs.TOKENS


@contextmanager
def only_compiled():
    """Gives a dictionary, which collects the kernels that would have been launched."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        compiled = run(kernel, *args, **kwargs | {"warmup": True})
        if not hasattr(type(compiled), "result"):  # It is no longer being compiled.
            kernels[compiled.hash] = compiled

    with simulated_gpu(), patch.object(triton.JITFunction, "run", launching(compile_only)):
        yield kernels


def compile_runner(shape, dtype, kv_dtype):
    """Every variant of every kernel that a runner launches. Its `down`s are FP8."""

    def read(role, layer):
        return torch.ones(shape.shape(role, layer), dtype=dtype)

    def stored(role, layer):
        if role not in ("down", "expert_down"):
            return read(role, layer)
        values = read(role, layer).to(torch.float8_e4m3fn)
        return Scaled(values, torch.ones(*values.shape[:-2], 1, 1), values.shape[-2:])

    def carrying(segment):
        net = shape.delta_net
        slots = net and torch.empty(2, *net.slot_shape, device=GPU)
        return segment._replace(carry=net and Carry(*slots))

    with only_compiled() as kernels:
        decoder = CudaDecoder(shape, read, kv_dtype, GPU, stored=stored, graphs=False)
        at_start = set(kernels)
        (arena,) = device_arenas(decoder.cache_groups, 2**23, GPU)
        runner, tables = decoder.runner([arena]), [[arena.take()]]
        sampler = runner.sampler(SamplingParams(1), [])
        for count, tokens in ((1, 1), (3, 1), (16, 1), (1, 16)):
            segment = Segment([1] * tokens, 1, tables, 1, sampler=sampler, masked=True)
            runner.forward([carrying(segment) for _ in range(count)]).sample([[1]] * count)
        assert set(kernels) == at_start, "a request would have had to wait for the compiler"
    return kernels.values()


def check(built, capability, case):
    shared = built.metadata.shared
    print(f"sm_{capability} {built.name} {case} {shared=}")
    assert f".target sm_{capability}" in built.asm["ptx"] and built.asm["cubin"]
    assert shared <= SHARED_BYTES[capability]


@triton.jit
def _broken(OVERLAP: tl.constexpr):
    tl.static_assert(False)


def check_a_failure():
    """It is raised when the kernel is launched, and leaves Triton able to compile the others."""
    with only_compiled():
        with compiling():
            launch(_broken, (1,))
        with TestCase().assertRaises(triton.CompilationError):
            launch(_broken, (1,))


def main():
    graphs.TOKENS = TOKENS
    simulator.MEMORY = 2**30
    for capability in SHARED_BYTES:
        simulator.PROPERTIES.major = capability // 10
        driver = SimpleNamespace(
            get_current_device=lambda number=capability: number,  # Triton caches by device.
            get_current_stream=lambda _: 0,
            get_current_target=lambda number=capability: GPUTarget("cuda", number, 32),
        )
        triton.runtime.driver.set_active(driver)
        check_a_failure()
        for shape, dtype, kv_dtype in CASES:
            for built in compile_runner(shape, dtype, kv_dtype):
                check(built, capability, f"{shape.head_dim=} {kv_dtype}")
        with only_compiled() as kernels:
            triton_norms.build(GPU, torch.bfloat16, width=5120, head_dim=128)
        for built in kernels.values():
            check(built, capability, "of DreamZero")


main()
