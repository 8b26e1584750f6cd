"""Chat on a decoder-only language model."""

from pathlib import Path

import torch

from tenuto.errors import InvalidInput
from tenuto.models.chat.model import ChatModel
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.fused import load_decoder

_KV_DTYPES = {"auto": torch.float16, "float16": torch.float16, "float32": torch.float32}


def load(folder: Path, *, kv_dtype: str | torch.dtype = "auto", weights: str = "auto") -> ChatModel:
    dtype = _KV_DTYPES.get(str(kv_dtype).removeprefix("torch."))
    if dtype is None:
        raise InvalidInput(f"kv_dtype must be one of {', '.join(_KV_DTYPES)}, not {kv_dtype!r}")
    decoder, identity = load_decoder(folder, kv_dtype=dtype, weights=weights)
    return ChatModel(decoder, ChatTokenizer(folder), identity)
