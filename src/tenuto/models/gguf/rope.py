"""RoPE as a GGUF file gives it: some in keys, and some as a tensor with a number for each pair."""

import math
from dataclasses import replace

from torch import Tensor

from tenuto.kernels.architecture import Rope
from tenuto.models.fused.rope import yarn_growth, yarn_ramp
from tenuto.models.gguf.file import GGUFFile
from tenuto.models.gguf.header import damaged

TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_SCALING = "{arch}.rope.scaling."
_STILL = 1e20
"""Gemma 4's pairs that do not turn have a divisor of 1e30."""


def full_rope(file: GGUFFile, head_dim: int) -> Rope:
    """That of the layers that do not slide."""
    key = "{arch}.rope.dimension_count"
    width, theta = file.size(key, head_dim), file.positive("{arch}.rope.freq_base", 1e4)
    if width % 2 or width > head_dim:
        raise file.malformed(key, f"an even number up to {head_dim}")
    match file.get(_SCALING + "type", str, "linear"):
        case "none":
            rope = Rope(theta)
        case "linear" | "longrope":
            rope = Rope(theta, _factor(file))
        case "yarn":
            rope = _yarn(file, theta, width)
        case _:
            raise file.unsupported(_SCALING + "type", "none, linear, yarn or longrope")
    return replace(
        rope,
        amplitude=rope.amplitude * file.positive(_SCALING + "attn_factor", 1.0),
        width=width if width < head_dim else None,
        divisors=_divisors(file, width // 2),
    )


def sliding_rope(file: GGUFFile, head_dim: int) -> Rope:
    if file.size(key := "{arch}.rope.dimension_count_swa", head_dim) != head_dim:
        raise file.unsupported(key, f"all {head_dim} numbers of a head to turn")
    return Rope(file.positive("{arch}.rope.freq_base_swa", 1e4))


def max_context(file: GGUFFile) -> int:
    # Ministral 3 scales its queries, but only past the context that it was first trained on.
    if file.get("{arch}.attention.temperature_scale", float, 0.0):
        return _trained_on(file)
    context = file.size("{arch}.context_length")
    if file.raw(_SCALING + "type") == "yarn":
        return max(context, int(_factor(file) * _trained_on(file)))
    return context


def _trained_on(file: GGUFFile) -> int:
    return file.size(_SCALING + "original_context_length", file.size("{arch}.context_length"))


def _factor(file: GGUFFile) -> float:
    """As in llama.cpp, 0 is none."""
    keys = filter(file.raw, (_SCALING + "factor", "{arch}.rope.scale_linear"))
    return next(map(file.positive, keys), 1.0)


def _yarn(file: GGUFFile, theta: float, width: int) -> Rope:
    for name, supported in (("yarn_ext_factor", 1), ("yarn_truncate", True)):
        if file.raw(_SCALING + name) not in (None, supported):
            raise file.unsupported(_SCALING + name, "YaRN without it")
    if theta <= 1:
        raise file.malformed("{arch}.rope.freq_base", "more than 1")
    fast = file.positive(_SCALING + "yarn_beta_fast", 32.0)
    slow = file.positive(_SCALING + "yarn_beta_slow", 1.0)
    factor, amplitude = _factor(file), yarn_growth(_factor(file), 1)
    if file.raw(key := _SCALING + "yarn_log_multiplier"):
        amplitude /= yarn_growth(factor, file.positive(key))
    return Rope(
        theta,
        factor,
        yarn=yarn_ramp(theta, width, _trained_on(file), fast, slow),
        amplitude=file.positive(_SCALING + "yarn_attn_factor", amplitude),
    )


def _divisors(file: GGUFFile, pairs: int) -> tuple[float, ...] | None:
    """Of LongRoPE's two sets, llama.cpp takes one for every position, by the context's length."""
    every, long, short = TENSORS
    if every in file.tensors:
        name = every
    elif long in file.tensors or short in file.tensors:
        name = long if file.size("{arch}.context_length") > _trained_on(file) else short
    else:
        return None
    found = file.read(name)
    if not (isinstance(found, Tensor) and found.shape == (pairs,) and (found > 0).all()):
        raise damaged(file.path, f"{name} is not {pairs} positive numbers")
    return tuple(math.inf if each > _STILL else each for each in found.tolist())
