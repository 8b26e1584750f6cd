"""Finds where each written word ends among a sentence's phonemes."""

import re
from difflib import SequenceMatcher

import numpy as np

# Chinese and Japanese have no spaces, so there each character counts as a word.
_WORD = re.compile(r"\s*(?:[\u3040-\u9fff]|[^\s\u3040-\u9fff]+)")


def split_words(text: str) -> list[str]:
    """Each with the spaces before it."""
    return _WORD.findall(text)


def word_ends(alone: list[str], together: str) -> list[int]:
    """How many of the phonemes `together` have been said at the end of each word.

    eSpeak joins words ("in the") and parts others ("42") without saying so. So each word is also
    spelt `alone`, and the two spellings are aligned.
    """
    apart = " ".join(alone)
    known = [(0, 0)]
    for ours, theirs, size in SequenceMatcher(None, apart, together, False).get_matching_blocks():
        known += [(ours, theirs), (ours + size, theirs + size)]
    # Where `together` has more, such as punctuation, a word ends before that.
    places = dict(reversed(known))
    starts = sorted(places)
    ends = np.cumsum([len(each) + 1 for each in alone]) - 1
    found = np.interp(ends, starts, [places[each] for each in starts])
    return [round(each) for each in found]
