"""What the DiT does between its matrix products, in PyTorch. `triton_norms` is the GPU's twin."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_and_norm(
    residual: Tensor, update: Tensor, gate: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """Add `gate * update` to `residual` in place, and return its layer norm."""
    return F.layer_norm(residual.addcmul_(gate, update), weight.shape, weight, bias, eps)


def norm_and_rotate(qkv: Tensor, weights: Tensor, cos_sin: Tensor, eps: float) -> None:
    """Normalise the queries and keys of [branch, token, 3, width] in place, and turn their pairs.

    `weights` is [2, width], and `cos_sin` [token, head_dim / 2, 2].
    """
    both = qkv[:, :, :2]
    normed = F.rms_norm(both.float(), both.shape[-1:], eps=eps) * weights
    pairs = torch.view_as_complex(normed.unflatten(-1, (-1, *cos_sin.shape[1:])))
    turned = pairs * torch.view_as_complex(cos_sin)[:, None, None]
    both.copy_(torch.view_as_real(turned).flatten(-3))
