"""A vision tower's shape as data: a SigLIP encoder, then a connector that folds its patches."""

from typing import Any, Literal, NamedTuple, Protocol, get_args

from numpy.typing import NDArray
from torch import Tensor

LayerRole = Literal["attention_norm", "query", "key", "value", "output", "mlp_norm", "up", "down"]
Role = LayerRole | Literal["patches", "positions", "final_norm", "connector"]
LAYER_ROLES: tuple[Role, ...] = get_args(LayerRole)


class ReadWeight(Protocol):
    def __call__(self, role: Role, layer: int = 0, *, bias: bool = False) -> Tensor: ...


class TowerShape(NamedTuple):
    layers: int
    hidden: int
    ffn: int
    heads: int
    norm_eps: float
    side: int
    """The side of an image, in pixels. What is left over from whole patches is not seen."""
    patch: int
    """The side of a patch, in pixels."""
    scale: int
    """The side of a token, in patches."""
    features: int
    """The language model's width."""

    @property
    def grid(self) -> int:
        return self.side // self.patch

    @property
    def tokens(self) -> int:
        return (self.grid // self.scale) ** 2

    def weight(self, role: Role) -> tuple[int, ...]:
        """A weight's shape. That of its bias is the first size alone."""
        special: dict[Role, tuple[int, ...]] = {
            "patches": (self.hidden, 3, self.patch, self.patch),
            "positions": (self.grid**2, self.hidden),
            "up": (self.ffn, self.hidden),
            "down": (self.hidden, self.ffn),
            "connector": (self.features, self.hidden * self.scale**2),
        }
        return special.get(role, (self.hidden,) * (1 if role.endswith("norm") else 2))

    def by_token(self, square: NDArray[Any], patch: int = 1) -> NDArray[Any]:
        """[patch, place in the patch, column], with each token's patches next to one another.

        Attention ignores order, so this is the connector's pixel shuffle, done beforehand.
        """
        tokens = self.grid // self.scale
        cut = square.reshape(tokens, self.scale, patch, tokens, self.scale, patch, -1)
        return cut.transpose(0, 3, 1, 4, 2, 5, 6).reshape(self.grid**2, patch**2, -1)
