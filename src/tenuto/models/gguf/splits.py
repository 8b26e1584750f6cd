"""How byte-level BPE cuts text into words before it merges, by llama.cpp's name for each way."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that those before it left."""
    whole_words: bool = False
    """Whether a word in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    composes: bool = False
    """Whether text is first put in Unicode's form NFC."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, marks: str = "") -> str:
    word, signs = rf"{_LEAD}[\p{{L}}{marks}]+", rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return "|".join([_SUFFIX, word, digits, signs, _SPACES])


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_NAMED = {
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Split(
        (_by_letters(_THREE),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": Split((_by_letters(_THREE),)),
    "minicpm5": Split((_THREE, _by_letters(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen": Split((_by_letters(_ONE),), composes=True),
    "qwen35": Split((_by_letters(_ONE, r"\p{M}"),), composes=True),
    "megrez stablelm2": Split((_by_letters(_ONE),)),
    "tekken pixtral": Split((_by_case(_ONE),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2": Split((_by_case(_THREE, f"{_SUFFIX}?"),)),
    "smollm starcoder refact command-r exaone minerva-7b": Split((_ONE, _GPT2)),
    "gpt-2 phi-2 mpt olmo mellum trillion granite-docling a.x-4.0": Split((_GPT2,)),
    "deepseek-coder": Split(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _ONE,
        )
    ),
}
SPLITS = {name: split for names, split in _NAMED.items() for name in names.split()}
