"""A model as the compiled step reads it."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from tenuto.kernels.cpu.layers import Floats, Integers
from tenuto.kernels.roles import Role

JOINED: tuple[tuple[Role, ...], ...] = (
    ("query", "key", "value", "delta_qkv", "delta_gate", "delta_beta", "delta_step"),
    ("output", "delta_output"),
    ("gate", "up"),
    ("down",),
    ("router", "shared_gate"),
    ("expert_gate", "expert_up"),
    ("expert_down",),
    ("input_projection",),
    ("input_gate",),
    ("input_output",),
)
"""Each of a layer's matrices is made of those of these projections that the layer has."""
QKV, OUTPUT, GATE_UP, DOWN = range(4)
ROUTER, EXPERT_GATE_UP, EXPERT_DOWN = range(4, 7)
INPUT_PROJECTION, INPUT_GATE, INPUT_OUTPUT = range(7, 10)

VECTORS: tuple[Role, ...] = (
    *("attention_norm", "mlp_norm", "output_norm", "down_norm", "query_norm", "key_norm"),
    *("router_norm", "expert_input_norm", "expert_output_norm", "shared_output_norm"),
    *("expert_scales", "delta_gain", "delta_step_bias", "delta_log_rate"),
    *("input_norm", "input_output_norm", "layer_scale"),
)
ATTENTION_NORM, MLP_NORM, OUTPUT_NORM, DOWN_NORM, QUERY_NORM, KEY_NORM = range(6)
ROUTER_NORM, EXPERT_INPUT_NORM, EXPERT_OUTPUT_NORM, SHARED_OUTPUT_NORM = range(6, 10)
EXPERT_SCALES, DELTA_GAIN, DELTA_STEP_BIAS, DELTA_LOG_RATE = range(10, 14)
INPUT_NORM, INPUT_OUTPUT_NORM, LAYER_SCALE = range(14, 17)

EMBEDDING, HEAD, INPUT_EMBEDDING = range(3)


class Model(NamedTuple):
    """Its fields are named as in `Architecture`. A number that is absent there is 0 here."""

    matrices: NDArray[Any]
    """[layer, place in JOINED, WEIGHT or BIAS]"""
    ends: NDArray[Any]
    """[EMBEDDING to INPUT_EMBEDDING, WEIGHT or BIAS]"""
    gains: Floats
    """[layer, place in VECTORS], with the final norm first in one more layer."""
    places: Integers
    frequencies: Floats
    pairs: Integers
    amplitudes: Floats
    """The RoPE of each cache group, which has that many of the frequencies."""
    hidden: int
    heads: int
    vocab_size: int
    max_context: int
    kv_layers: int
    layer_inputs: int
    norm_eps: float
    embedding_scale: float
    query_scale: float
    logit_cap: float
    gating: int
    head_norms: bool
    branch_norms: bool
    attention_gate: bool
    value_norm: bool
    keys_as_values: bool
    layer_scales: bool
