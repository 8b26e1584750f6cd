"""Chat on any causal language model that transformers has, through its own forward pass."""

from collections.abc import Mapping
from pathlib import Path

import torch

from tenuto.models.adapters import Adapters, Source
from tenuto.models.chat.model import ChatModel
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.general.loading import identify, load_network, unchanging
from tenuto.models.general.probe import choose_decoder
from tenuto.models.text.cache.none import NoCache
from tenuto.models.text.cache.paged import PagedCache
from tenuto.models.text.cache.recurrent import RecurrentCache


def load(
    folder: Path,
    *,
    device: str = "cpu",
    kv_dtype: torch.dtype | None = None,
    adapters: Mapping[str, Source] | None = None,
) -> ChatModel:
    """With no `kv_dtype`, keys and values are kept as the model computes them."""
    with unchanging(folder):
        network, files = load_network(folder, device), identify(folder)
    tokenizer = ChatTokenizer(folder)
    decoder = choose_decoder(network, kv_dtype)
    kept = kv_dtype or network.dtype
    dtypes = f"kv={kept} weights={network.dtype}".replace("torch.", "")
    identity = files | {"dtype": dtypes}
    cache = RecurrentCache if decoder.carrying else PagedCache if decoder.paging else NoCache
    return ChatModel(decoder, cache, tokenizer, identity, Adapters(adapters, decoder.adapter))
