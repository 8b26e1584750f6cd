"""A GGUF file's tokenizer, chat templates and sampling defaults."""

from collections.abc import Iterable

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from tenuto.errors import InvalidInput
from tenuto.models.chat.options import sampling_defaults
from tenuto.models.chat.tokenizer import Parts
from tenuto.models.chat.tokenizer_identity import identify_by_source
from tenuto.models.gguf.file import GGUFFile
from tenuto.models.gguf.header import damaged
from tenuto.models.gguf.splits import SPLITS, Split

Merges = list[tuple[str, str]]

_KEY = "tokenizer.ggml."
_SPACE = "\u2581"
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_ENDS = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<end_of_utterance>", "<|EOT|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
"""A file has room for few of a model's end tokens, so llama.cpp knows the rest by spelling."""


def read_tokenizer(file: GGUFFile) -> Parts:
    model = file.get(_KEY + "model", str)
    if model not in ("gpt2", "llama", "gemma4"):
        raise file.unsupported(_KEY + "model", "gpt2, llama or gemma4")
    tokens, kinds = _tokens(file)
    vocabulary = {token: id for id, token in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        raise damaged(file.path, "its vocabulary has a token twice")
    usual = {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    ids = usual | _special_ids(file, len(tokens))
    named = {name: tokens[ids[key]] for name, key in _NAMED.items() if key in ids}
    ends = {ids[key] for key in ("eos", "eot", "eom") if key in ids}
    ends.update(vocabulary[token] for token in _ENDS if token in vocabulary)

    if model == "gpt2":
        split = _split(file)
        backend, adds_bos = _byte_level(file, vocabulary, split), split.adds_bos
    else:
        is_scored = model == "llama"
        merges = _scored_merges(file, tokens, kinds) if is_scored else _merges(file, vocabulary)
        prefixed = file.get(_KEY + "add_space_prefix", bool, is_scored)
        backend = _sentencepiece(vocabulary, merges, named.get("unk_token"), prefixed)
        adds_bos = True
    # Some early files of Gemma 4 wrongly say no.
    adds_bos = model == "gemma4" or file.get(_KEY + "add_bos_token", bool, adds_bos)
    bos = named.get("bos_token") if adds_bos else None
    _add_tokens(backend, tokens, kinds, control=[*ends, *([ids["bos"]] if bos else [])])
    if bos:
        opening = {"id": "bos", "ids": [ids["bos"]], "tokens": [bos]}
        backend.post_processor = TemplateProcessing("bos $A", special_tokens=[opening])

    sampling = {name: file.raw(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    defaults = sampling_defaults(sampling, file.path)
    source = [tokens, kinds, file.raw(_KEY + ("scores" if model == "llama" else "merges"))]
    identity = identify_by_source(source, backend)
    return Parts(backend, identity, _templates(file, bos), named, ends, defaults)


def _tokens(file: GGUFFile) -> tuple[list[str], list[int]]:
    """Without those at the end that only pad the vocabulary to the embedding's size."""
    tokens = file.items(_KEY + "tokens", str)
    kinds: list[int] = [TokenType.NORMAL] * len(tokens)
    if file.has(_KEY + "token_type"):
        kinds = file.items(_KEY + "token_type", int, len(tokens))
    count = len(tokens)
    while count and kinds[count - 1] == TokenType.UNUSED:
        count -= 1
    if count < 3:
        raise damaged(file.path, f"its vocabulary has {count} tokens")
    return [token or f"[EMPTY_{id}]" for id, token in enumerate(tokens[:count])], kinds[:count]


def _special_ids(file: GGUFFile, count: int) -> dict[str, int]:
    """Files have ids such as -1 for a token that the model lacks."""
    keys = {name: f"{_KEY}{name}_token_id" for name in (*_NAMED.values(), "eot", "eom")}
    ids = {name: file.get(key, int, -1) for name, key in keys.items()}
    return {name: id for name, id in ids.items() if 0 <= id < count}


def _split(file: GGUFFile) -> Split:
    key = _KEY + "pre"
    if (name := file.get(key, str, "default")) == "default":
        raise InvalidInput(
            f"{file.path} does not say how its tokenizer splits text ({key}), and a guess would "
            "make the model worse; take a file that was converted after April 2024"
        )
    if name not in SPLITS:
        raise file.unsupported(key, f"one of the pre-tokenizers {', '.join(sorted(SPLITS))}")
    return SPLITS[name]


def _merges(file: GGUFFile, vocabulary: dict[str, int]) -> Merges:
    pairs = (merge.partition(" ") for merge in file.items(_KEY + "merges", str))
    return [
        (left, right)
        for left, _, right in pairs
        if left in vocabulary and right in vocabulary and left + right in vocabulary
    ]


def _scored_merges(file: GGUFFile, tokens: list[str], kinds: list[int]) -> Merges:
    """SentencePiece joins the neighbours that make the token with the best score."""
    scores = file.raw(key := _KEY + "scores")
    if not isinstance(scores, list) or len(scores) < len(tokens) or isinstance(scores[0], str):
        raise file.malformed(key, "a number for each token")
    plain = [id for id, kind in enumerate(kinds) if kind == TokenType.NORMAL]
    ranked = [tokens[id] for id in sorted(plain, key=lambda id: -scores[id])]
    pieces = set(ranked)
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in pieces and token[cut:] in pieces
    ]


def _byte_level(file: GGUFFile, vocabulary: dict[str, int], split: Split) -> Tokenizer:
    backend = Tokenizer(BPE(vocabulary, _merges(file, vocabulary), ignore_merges=split.whole_words))
    if file.get(_KEY + "normalizer.nfc", bool, split.composes):
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(each), "isolated") for each in split.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    vocabulary: dict[str, int], merges: Merges, unknown: str | None, prefixed: bool
) -> Tokenizer:
    """As in llama.cpp, the space before a text also follows each added token."""
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    if prefixed:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), backend.normalizer])
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    return backend


def _add_tokens(
    backend: Tokenizer, tokens: list[str], kinds: list[int], control: Iterable[int]
) -> None:
    """Added tokens are found in a text before it is split. Special ones are not shown."""
    hidden = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
    special = {*control, *(id for id, kind in enumerate(kinds) if kind in hidden)}
    added = special.union(id for id, kind in enumerate(kinds) if kind == TokenType.USER_DEFINED)
    backend.add_tokens(
        [AddedToken(tokens[id], special=id in special, normalized=False) for id in sorted(added)]
    )


def _templates(file: GGUFFile, bos: str | None) -> dict[str, str]:
    """llama.cpp adds the first token itself, so some files' templates have had it taken out."""
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    texts = {
        name: file.get(key, str).removeprefix("\ufeff")
        for name, key in keys.items()
        if file.raw(key)
    }
    return {
        name: "{{ bos_token }}" + text if bos and not ("bos_token" in text or bos in text) else text
        for name, text in texts.items()
    }
