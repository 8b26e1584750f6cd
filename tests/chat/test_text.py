from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenuto.models.text.detokenize import Detokenizer, Pieces, StopFilter


def stream(chunks, stops=()):
    """The pieces that a reply spelt in these byte strings is streamed as."""
    text = Detokenizer(
        Pieces(lambda ids: b"".join(chunks[i] for i in ids).decode(errors="replace"))
    )
    stop, pieces = StopFilter(stops), []
    for token in range(len(chunks)):
        pieces.append(stop.push(text.push(token)))
        if stop.hit:
            break
    else:
        pieces.append(stop.push("", last=True))
    return [piece for piece in pieces if piece]


def split(data, cuts):
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    return [data[a:b] for a, b in pairwise(edges)]


@pytest.mark.parametrize("cuts", [[1], [2], [1, 2, 3]])
def test_a_character_spread_over_tokens_comes_whole(cuts):
    assert stream([b"a", *split("🦀".encode(), cuts), b"b"]) == ["a", "🦀", "b"]


def test_a_character_that_the_limit_cuts_short_is_left_out():
    assert stream([b"a", b"b\xf0\x9f"]) == ["a", "b"]


def test_no_part_of_a_stop_string_is_sent_but_a_near_miss_is():
    assert stream([b"go E", b"N", b"D now"], ["END"]) == ["go "]
    assert stream([b"go E", b"N"], ["END"]) == ["go ", "EN"]


@given(st.text("ab é🦀", max_size=20), st.text("ab🦀", min_size=1, max_size=3), st.data())
def test_any_spelling_streams_the_text_up_to_the_stop(text, stop, data):
    chunks = split(text.encode(), data.draw(st.lists(st.integers(0, 60))))
    assert "".join(stream(chunks, [stop])) == text.partition(stop)[0]
