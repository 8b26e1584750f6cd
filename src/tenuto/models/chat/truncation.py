"""A prompt without the oldest messages, for a chat that has outgrown a limit and keeps them."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby
from math import inf

from tenuto.errors import ContextOverflow
from tenuto.models.chat.transcript import Transcript
from tenuto.models.chat.window import Cut, Encode, cuts_of, from_cut


def truncate(
    transcript: Transcript, encode: Encode, limit: int
) -> tuple[Cut | None, Sequence[int]]:
    """Where to cut for at most `limit` tokens, or else for the fewest; and the prompt then.

    A cut that moves makes the whole prompt new to the cache. So it is made at marks that depend
    only on what comes before them, and then stays for several turns, even with no session.
    """
    messages = transcript.read()
    if not (cuts := list(cuts_of(messages))):
        return None, encode(transcript)
    encoded = cache(lambda cut: encode(Transcript((), from_cut(messages, *cut))))

    def length(cut: Cut) -> float:
        try:
            return len(encoded(cut))
        except ContextOverflow:
            return inf

    def first_that_fits(among: list[Cut]) -> Cut:
        return among[bisect_left(among, True, hi=len(among) - 1, key=lambda c: length(c) <= limit)]

    # At four characters a token, the marks are a quarter of the limit apart.
    starts = list(accumulate((len(str(each)) for each in messages), initial=0))
    marks = [next(same) for _, same in groupby(cuts, lambda cut: starts[cut[0]] // limit)]
    cut = first_that_fits(marks)
    if not limit // 2 <= length(cut) <= limit:
        cut = first_that_fits(cuts)
    return cut, encoded(cut)
