"""How every kernel here is launched, and what it does first.

A launch depends only on a step's capacities. Each kernel reads from the plan how much of them is
in use, so one graph serves steps of many sizes.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_only_compiling = ContextVar("only_compiling", default=False)


def gpu() -> Any:
    """The current device's properties."""
    return torch.cuda.get_device_properties(torch.cuda.current_device())


def is_hopper() -> bool:
    return bool(gpu().major == 9)


def padded(size: int) -> int:
    """Triton's tiles have powers of two for sides."""
    return 1 << (size - 1).bit_length()


def programs(items: int, each: int) -> int:
    return -(-items // each)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """The kernel takes `OVERLAP`, and calls `follow` with it."""
    overlap = is_hopper()
    kernel.run(
        *args,
        grid=grid,
        warmup=_only_compiling.get(),
        OVERLAP=overlap,
        launch_pdl=overlap,
        # Or the compiler could fuse a multiply and an add in one variant, and not in another.
        enable_fp_fusion=False,
        **options,
    )


@contextmanager
def compiling() -> Iterator[None]:
    """Inside, a launch only compiles its kernel, and does so beside the others.

    One that fails raises when it is next launched. If it raised here, Triton 3.6 would stay in this
    mode, and could compile nothing more in this thread.
    """
    token = _only_compiling.set(True)
    try:
        with (
            ThreadPoolExecutor(os.cpu_count()) as threads,
            triton.AsyncCompileMode(threads, ignore_errors=True),
        ):
            yield
    finally:
        _only_compiling.reset(token)


@triton.jit
def follow(OVERLAP: tl.constexpr):
    """Wait for the kernel before. With `OVERLAP`, a kernel starts while that one still runs.

    Every program calls this before it returns, writes, or reads anything but weights and the plan.
    """
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def address(at, dtype: tl.constexpr):
    """The pointer that two of the plan's integers hold."""
    return tl.load(at.to(tl.pointer_type(tl.int64))).to(tl.pointer_type(dtype))
