"""The CPU that Numba compiles for, and the cache that makes compiling a one-time cost."""

import sys
import time
from collections.abc import Callable
from hashlib import sha256
from importlib.resources import files
from typing import Any, TypeVar, cast

from llvmlite import binding, ir
from numba import njit, typeof
from numba.core import config, event
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from tenuto.kernels.cpu.disk_cache import DiskCache
from tenuto.memory.layout import PAGE_TOKENS

Function = TypeVar("Function", bound=Callable[..., Any])


def _find_target() -> tuple[str, str, str]:
    """Numba's target, not the host: NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can make them differ."""
    settings: Any = config
    chosen = settings.CPU_FEATURES
    # LLVM leaves Arm's dot product out of the host's features, but NumPy asks the system.
    if chosen is None and settings.CPU_NAME is None and __cpu_features__.get("ASIMDDP"):
        settings.CPU_FEATURES = f"{get_host_cpu_features()},+dotprod".lstrip(",")
    try:
        return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())
    finally:
        settings.CPU_FEATURES = chosen


_TRIPLE, _CPU, _FEATURES = _find_target()
FEATURES = frozenset(name[1:] for name in _FEATURES.split(",") if name.startswith("+"))
IS_X86 = _TRIPLE.startswith("x86_64")
IS_ARM = _TRIPLE.startswith(("aarch64", "arm64"))
HAS_FMA = IS_ARM or "fma" in FEATURES
HAS_FLOAT16 = IS_ARM or "f16c" in FEATURES
HAS_AVX512 = "avx512bw" in FEATURES
REGISTER = 16 if HAS_AVX512 else 4 if IS_ARM else 8
"""How many 32-bit numbers the multiply treats as one register."""

# Kernels allocate nothing, so they do without reference counts, which threads would fight over.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _digest_build() -> str:
    digest = sha256(repr((_TRIPLE, _CPU, _FEATURES, PAGE_TOKENS)).encode())
    for source in sorted(files(__package__).iterdir(), key=lambda source: source.name):
        if source.name.endswith(".py"):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


BUILD = _digest_build()
"""Names the kernels' source and target together."""


def kernel(function: Function) -> Function:
    """Make a function callable from compiled code, and only from there."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, **_OPTIONS}
    return cast(Function, njit(**options)(function))


def inlined(function: Function) -> Function:
    """A kernel that is pasted into its callers. Each level of calls compiles all below it anew."""
    return cast(Function, njit(inline="always", **_OPTIONS)(function))


def compile_entry(function: Function, *example: object, name: str | None = None) -> Function:
    """Compile a function for Python to call without the GIL, or fetch it from the disk cache.

    The result checks no types: its arguments must have those of `example`.
    """
    # Numba watches only the file that defines the function, but names the cache after it.
    name = name or function.__name__
    function.__qualname__ = f"{name}_{BUILD}"
    dispatcher = njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = DiskCache(function)
    with event.install_listener("numba:compile", _Progress(name)):
        return cast(Function, dispatcher.compile(tuple(map(typeof, example))))


_engines: list[binding.ExecutionEngine] = []
"""Each owns its machine code."""


def compile_module(module: ir.Module) -> tuple[int, ...]:
    """The addresses of its functions. It is too quick to be worth a cache."""
    target = binding.Target.from_triple(_TRIPLE)
    machine = target.create_target_machine(cpu=_CPU, features=_FEATURES, opt=2, jit=True)
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    engine = binding.create_mcjit_compiler(parsed, machine)
    _engines.append(engine)
    engine.finalize_object()
    defined = (each.name for each in module.functions if not each.is_declaration)
    return tuple(map(engine.get_function_address, defined))


class _Progress(event.Listener):
    """Prints a dot for each function compiled. A cache hit compiles none, and prints nothing."""

    def __init__(self, name: str) -> None:
        self._name = name.strip("_").replace("_", " ")
        self._depth = 0
        self._began = time.monotonic()

    def on_start(self, _event: object) -> None:
        if not self._depth:
            self._print(f"Compiling tenuto's {self._name} kernel for this CPU, once ")
        self._depth += 1

    def on_end(self, _event: object) -> None:
        self._depth -= 1
        self._print("." if self._depth else f" {time.monotonic() - self._began:.0f} s\n")

    def _print(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)
