"""A decoder's weights by what they do, whatever a checkpoint calls them."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from tenuto.kernels.quantised import Quantised

Role = Literal[
    "embedding",
    "final_norm",
    "head",
    # Attention.
    "attention_norm",
    "query",
    "key",
    "value",
    "query_norm",
    "key_norm",
    "output",
    "output_norm",
    # The MLP.
    "mlp_norm",
    "gate",
    "up",
    "down",
    "down_norm",
    "layer_scale",
    # Gated DeltaNet.
    "delta_qkv",
    "delta_gate",
    "delta_beta",
    "delta_step",
    "delta_conv",
    "delta_step_bias",
    "delta_log_rate",
    "delta_gain",
    "delta_output",
    # A mixture of experts.
    "router",
    "expert_gate",
    "expert_up",
    "expert_down",
    "shared_gate",
    "router_norm",
    "expert_scales",
    "expert_input_norm",
    "expert_output_norm",
    "shared_output_norm",
    # Per-layer inputs.
    "input_embedding",
    "input_projection",
    "input_norm",
    "input_gate",
    "input_output",
    "input_output_norm",
]
PROJECTIONS: tuple[Role, ...] = ("query", "key", "value", "output", "gate", "up", "down")
"""Llama's matrices."""
EXPERTS: tuple[Role, ...] = ("expert_gate", "expert_up", "expert_down")
"""Each is a matrix for every expert: [expert, outputs, inputs]."""
LINEARS: tuple[Role, ...] = (
    *PROJECTIONS,
    *("delta_qkv", "delta_gate", "delta_beta", "delta_step", "delta_output"),
    *("router", "shared_gate", *EXPERTS, "input_projection", "input_gate", "input_output"),
)
"""The matrices that an adapter may change."""


class ReadWeight(Protocol):
    def __call__(self, role: Role, layer: int, *, bias: bool = False) -> Tensor:
        """Fetch a weight, or a projection's bias, by role and layer (0 outside the layers).

        Matrices are [outputs, inputs], and a norm's weight is the gain that it multiplies by.
        """
        ...


class Scaled(NamedTuple):
    """An FP8 matrix, or one for each expert, whose numbers each count times their block's scale."""

    values: Tensor
    """float8_e4m3fn [..., outputs, inputs]"""
    scales: Tensor
    """float32 [..., block of outputs, block of inputs]"""
    block: tuple[int, int]
    """A block's outputs and inputs. The last in each direction may be cut short."""


ReadStored = Callable[[Role, int], Tensor | Scaled | Quantised]
"""Fetch a matrix as its checkpoint holds it."""
