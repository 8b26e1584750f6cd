"""Compiles the kernels for real GPUs, without one: python -m tests.gpu.compiling [--all]

A decoder starts on the simulator, and each of its launches is compiled instead of run.
"""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

from tenuto.kernels.architecture import Architecture, Rope
from tenuto.kernels.batch import Segment
from tenuto.kernels.cuda.decoder import CudaDecoder
from tenuto.memory.slab import device_arenas
from tests.gpu.simulator import GPU, launching, simulated_gpu

SM_80, SM_90 = GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32)
SHARED_BYTES = 99 * 1024
"""What a program may have on sm_86 and sm_89, which have the least."""

LLAMA = Architecture(2, 576, 1536, 8, 2, 64, 100, 4096, 1e-6, Rope(1e4), tied=True)
GEMMA = replace(LLAMA, head_norms=True, branch_norms=True, activation="gelu_tanh")
CASES = [(GEMMA, 128, torch.bfloat16, torch.float16)]
if "--all" in sys.argv:
    CASES += [(LLAMA, size, torch.float32, torch.float32) for size in (256, 128, 64)]
    CASES += [(GEMMA, 256, torch.bfloat16, torch.float16), (LLAMA, 64, *[torch.float16] * 2)]


def compile_decoder(shape, dtype, kv_dtype):
    """Every variant of every kernel that the decoder launches, as built for sm_80."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        compiled = run(kernel, *args, **kwargs | {"warmup": True})
        kernels[compiled.hash] = compiled

    with patch.object(triton.JITFunction, "run", launching(compile_only)):
        decoder = CudaDecoder(
            shape, lambda role, _: torch.ones(shape.shape(role), dtype=dtype), kv_dtype, GPU
        )
        at_start = set(kernels)
        (arena,) = device_arenas(decoder.cache_groups, 2**23, GPU)
        tables = [[arena.take() for _ in range(3)]]
        for count, tokens in ((1, 1), (3, 1), (16, 1), (1, 16), (5, 77)):
            decoder.step([arena], [Segment([1] * tokens, 1, tables, True)] * count)
        assert set(kernels) == at_start, "a request would have had to wait for the compiler"
    return kernels.values()


def main():
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: SM_80,
    )
    triton.runtime.driver.set_active(driver)
    for shape, head_dim, dtype, kv_dtype in CASES:
        with simulated_gpu():
            kernels = compile_decoder(replace(shape, head_dim=head_dim), dtype, kv_dtype)
        for kernel in kernels:
            names = ("num_warps", "num_stages", "enable_fp_fusion")
            options = {name: getattr(kernel.metadata, name) for name in names}
            for target, built in (80, kernel), (90, triton.compile(kernel.src, SM_90, options)):
                shared = built.metadata.shared
                print(f"sm_{target} {built.name} head_dim={head_dim} {kv_dtype} shared={shared}")
                assert f".target sm_{target}" in built.asm["ptx"] and built.asm["cubin"]
                assert shared <= SHARED_BYTES


main()
