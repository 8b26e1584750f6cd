"""RoPE as a config.json gives it, in the keys of transformers 4 or of transformers 5."""

import math
from dataclasses import replace

from tenuto.kernels.architecture import Rope
from tenuto.models.fused.settings import Settings, malformed, positive, section, size, unsupported

FULL, SLIDING = "full_attention", "sliding_attention"

_YARN_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor"),
    *("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    # These share the pairs among an image's axes, whose positions are all the same in text.
    *("mrope_section", "mrope_interleaved"),
}
_GEMMA4: Settings = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_theta": 1e4},
}


def max_context(config: Settings) -> int:
    """People turn YaRN on to lengthen the context, and leave max_position_embeddings as it was."""
    context, rope = _declared_context(config), _shared_settings(config)
    if _kind(rope) != "yarn":
        return context
    return max(context, int(positive(rope, "factor", 1) * _trained_on(rope, config)))


def shared_rope(config: Settings, head_dim: int) -> Rope:
    return _rope(
        _shared_settings(config), config, positive(config, "rope_theta", 10000.0), head_dim
    )


def partial_rope(config: Settings, head_dim: int) -> Rope:
    """For a family that turns only the first part of each head."""
    rope, name = _shared_settings(config), "partial_rotary_factor"
    factor = positive(rope, name, positive(config, name, 1))
    width = int(head_dim * factor)
    if width % 2 or not 0 < width <= head_dim:
        raise unsupported(name, factor, "an even number of a head's numbers to turn")
    theta = positive(config, "rope_theta", 10000.0)
    return replace(_rope(rope | {name: 1}, config, theta, width), width=width)


def layer_type_rope(config: Settings, kind: str, head_dim: int) -> Rope:
    """Gemma 4's, which has no older keys, and may leave the slowest pairs still."""
    rope = section(section(config, "rope_parameters") or _GEMMA4, kind)
    if config.get("rope_scaling"):
        raise unsupported("rope_scaling", config["rope_scaling"], "rope_parameters in its place")
    theta = positive(rope, "rope_theta")
    if _kind(rope) != "proportional":
        return _rope(rope, config, theta, head_dim)
    moving = int(positive(rope, "partial_rotary_factor", 1) * head_dim // 2)
    return Rope(theta, positive(rope, "factor", 1), moving=moving)


def split_ropes(config: Settings, head_dim: int) -> tuple[Rope, Rope]:
    """Those of the full and of the sliding layers, for a family that has one for each."""
    kinds = section(config, "rope_parameters")
    if kinds.keys() - {FULL, SLIDING}:
        raise unsupported("rope_parameters", kinds, f"one for {FULL} and one for {SLIDING}")
    full = section(kinds, FULL) | section(config, "rope_scaling")
    # In transformers, the older name for the kind loses to the "default" that it is laid over.
    if "type" in full and "rope_type" not in full:
        raise unsupported("rope_scaling", full, "its kind under rope_type")
    return (
        _rope(full, config, positive(config, "rope_theta"), head_dim),
        _rope(section(kinds, SLIDING), config, positive(config, "rope_local_base_freq"), head_dim),
    )


def _shared_settings(config: Settings) -> Settings:
    return section(config, "rope_scaling") or section(config, "rope_parameters")


def _declared_context(config: Settings) -> int:
    return size(config, "max_position_embeddings", 2048)


def _kind(rope: Settings) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def _rope(rope: Settings, config: Settings, theta: float, head_dim: int) -> Rope:
    for name, value in rope.items():
        if isinstance(value, dict):
            raise unsupported(f"RoPE for {name}", value, "one setting for every layer")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor", rope["partial_rotary_factor"], "1")
    theta = positive(rope, "rope_theta", theta)
    match _kind(rope):
        # Dynamic scaling begins past max_position_embeddings, further than any token sees.
        case "default" | "dynamic":
            return Rope(theta)
        case "linear":
            return Rope(theta, positive(rope, "factor"))
        case "llama3":
            low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
            if high <= low:
                raise malformed("high_freq_factor", high, f"more than low_freq_factor, {low}")
            return Rope(theta, positive(rope, "factor"), (_trained_on(rope, config), low, high))
        case "yarn":
            return _yarn(rope, config, theta, head_dim)
        case other:
            raise unsupported("rope_type", other, "default, dynamic, linear, llama3 or yarn")


def _trained_on(rope: Settings, config: Settings) -> int:
    """The context before it was stretched."""
    name = "original_max_position_embeddings"
    context = size(rope, name, _declared_context(config))
    if config.get(name, context) != context:
        raise unsupported(name, config[name], f"the same as in its RoPE settings, {context}")
    return context


def _yarn(rope: Settings, config: Settings, theta: float, head_dim: int) -> Rope:
    for name in sorted(rope.keys() - _YARN_KEYS):
        if (name, rope[name]) != ("truncate", True):
            raise unsupported(name, rope[name], "YaRN without it")
    if theta <= 1:
        raise malformed("rope_theta", theta, "more than 1")
    context = _trained_on(rope, config)
    factor = positive(rope, "factor", _declared_context(config) / context)
    fast, slow = positive(rope, "beta_fast", 32), positive(rope, "beta_slow", 1)
    amplitude = yarn_growth(factor, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = yarn_growth(factor, positive(rope, "mscale"))
        amplitude /= yarn_growth(factor, positive(rope, "mscale_all_dim"))
    amplitude = positive(rope, "attention_factor", amplitude)
    ramp = yarn_ramp(theta, head_dim, context, fast, slow)
    return Rope(theta, factor, yarn=ramp, amplitude=amplitude)


def yarn_ramp(
    theta: float, width: int, context: int, fast: float, slow: float
) -> tuple[float, float]:
    """The pairs that make `fast` and `slow` turns in the context before it was stretched."""

    def pair_that_turns(times: float) -> float:
        return width / 2 * math.log(context / (times * math.tau), theta)

    low = max(math.floor(pair_that_turns(fast)), 0)
    high = min(math.ceil(pair_that_turns(slow)), width - 1)
    return low, high + 0.001 if low == high else high  # The ramp divides by their distance.


def yarn_growth(factor: float, rate: float) -> float:
    return 1 + 0.1 * rate * math.log(max(factor, 1))
