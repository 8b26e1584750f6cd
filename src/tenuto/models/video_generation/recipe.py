"""How each family of weights was trained to be run. Frames here are latent frames."""

import re
from typing import NamedTuple

from tenuto.errors import InvalidInput

CHUNK = 3
"""The frames that are denoised together."""
LONGEST_WINDOW = 1023
"""Wan has 1,024 positions each way."""
LONGEST_SIDE = 4096


class Recipe(NamedTuple):
    noise_levels: tuple[float, ...]
    """The share of noise at each pass over a chunk."""
    sink: int
    """The first frames, which every later one sees."""
    window: int
    """All that a chunk sees: the sink, the latest frames and itself."""

    @property
    def recent(self) -> int:
        return self.window - self.sink - CHUNK


def _shifted(*levels: float, shift: float) -> tuple[float, ...]:
    return tuple(shift * level / (1 + (shift - 1) * level) for level in levels)


_FOUR_STEPS = _shifted(1, 0.75, 0.5, 0.25, shift=5)
RECIPES = {
    "self-forcing": Recipe(_FOUR_STEPS, sink=3, window=21),
    "longlive": Recipe(_FOUR_STEPS, sink=3, window=12),
    "causvid": Recipe((1, 0.757, 0.522), sink=3, window=21),
}


def choose_recipe(name: object, sink: int | None, window: int | None) -> Recipe:
    if not isinstance(name, str) or name not in RECIPES:
        raise InvalidInput(f"recipe must be one of {', '.join(RECIPES)}, not {name!r:.80}")
    recipe = RECIPES[name]
    for option, frames in (("sink", sink), ("window", window)):
        if frames is None:
            continue
        if type(frames) is not int or frames not in range(0, LONGEST_WINDOW + 1, CHUNK):
            raise InvalidInput(
                f"{option} counts latent frames, and must be a multiple of {CHUNK} up to "
                f"{LONGEST_WINDOW}, not {frames!r:.80}"
            )
    recipe = Recipe(
        recipe.noise_levels,
        recipe.sink if sink is None else sink,
        recipe.window if window is None else window,
    )
    if recipe.recent < CHUNK:
        raise InvalidInput(
            f"a window holds the sink and at least two chunks, so with sink={recipe.sink} it must "
            f"be {recipe.sink + 2 * CHUNK} or more, not {recipe.window}"
        )
    return recipe


def parse_size(size: object) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,5})[x*](\d{1,5})", str(size))
    if not match or any(int(n) not in range(16, LONGEST_SIDE + 1, 16) for n in match.groups()):
        raise InvalidInput(
            f'size is width by height, as in "832x480", each a multiple of 16 up to '
            f"{LONGEST_SIDE}, not {size!r:.80}"
        )
    return int(match[1]), int(match[2])
