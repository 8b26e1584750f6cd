"""Chat on any causal language model that transformers has, through its own forward pass."""

from collections.abc import Mapping
from pathlib import Path

import torch

from tenuto.models.adapters import Adapters, Source
from tenuto.models.chat.model import ChatModel
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.general.loading import identify, load_network, unchanging, without_hub_code
from tenuto.models.general.probe import choose_decoder
from tenuto.models.text.cache.long_rope import LongRopeCache
from tenuto.models.text.cache.none import NoCache
from tenuto.models.text.cache.paged import PagedCache
from tenuto.models.text.cache.recurrent import RecurrentCache

_WEIGHT_DTYPES = torch.bfloat16, torch.float16, torch.float32


def load(
    folder: Path,
    *,
    device: str = "cpu",
    kv_dtype: torch.dtype | None = None,
    adapters: Mapping[str, Source] | None = None,
) -> ChatModel:
    """With no `kv_dtype`, keys and values are kept as the model computes them."""
    with without_hub_code():
        with unchanging(folder):
            network, files = load_network(folder, device), identify(folder)
        decoder = choose_decoder(network, kv_dtype)
    tokenizer = ChatTokenizer(folder)
    identity = files | _dtypes(kv_dtype, network.dtype)
    paged = LongRopeCache if decoder.short_context else PagedCache
    cache = RecurrentCache if decoder.carrying else paged if decoder.paging else NoCache
    return ChatModel(decoder, cache, tokenizer, identity, Adapters(adapters, decoder.adapter))


def identities(folder: Path, kv_dtype: torch.dtype | None) -> list[dict[str, str]]:
    """Those that `load` could give, since transformers chooses the dtype. It reads every weight."""
    files = identify(folder)
    return [files | _dtypes(kv_dtype, each) for each in _WEIGHT_DTYPES]


def _dtypes(kv_dtype: torch.dtype | None, weights: torch.dtype) -> dict[str, str]:
    return {"dtype": f"kv={kv_dtype or weights} weights={weights}".replace("torch.", "")}
