"""Which tokens of an endless sequence are kept: its first, and its latest."""

from dataclasses import dataclass

from tenuto.errors import InvalidInput
from tenuto.memory.layout import PAGE_TOKENS


@dataclass(frozen=True)
class Window:
    """At most `total` tokens: the `first` of the sequence, and the latest. It moves by pages."""

    first: int
    total: int

    def __post_init__(self) -> None:
        whole = all(type(n) is int and n % PAGE_TOKENS == 0 for n in (self.first, self.total))
        if not (whole and 0 <= self.first < self.total):
            raise InvalidInput(
                f"{self} must have multiples of {PAGE_TOKENS}, with 0 <= first < total"
            )

    def start(self, position: int) -> int:
        """The token at `position` sees the first tokens, and those from here to itself."""
        page_end = (position // PAGE_TOKENS + 1) * PAGE_TOKENS
        return self.first + max(0, page_end - self.total)
