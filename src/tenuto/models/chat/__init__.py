"""Chat on a decoder-only language model: on fused kernels if they know it, else on its own code."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from tenuto.errors import InvalidInput
from tenuto.kernels.runner import Decoder
from tenuto.models.adapters import Adapters, Source
from tenuto.models.chat.model import ChatModel
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.window import Windows
from tenuto.models.fused import NotFusable, Weights, load_decoder
from tenuto.models.peft import Adapter
from tenuto.models.text.cache.paged import PagedCache

if TYPE_CHECKING:
    from tenuto.models.general.decoder import GeneralDecoder

_KV_DTYPES = {"auto": None, "float16": torch.float16, "float32": torch.float32}

_log = logging.getLogger("tenuto.models")


def load(
    folder: Path,
    *,
    device: str = "cpu",
    kv_dtype: str | torch.dtype = "auto",
    weights: str = "auto",
    adapters: Mapping[str, Source] | None = None,
    cuda_graphs: bool = True,
) -> ChatModel:
    if (name := str(kv_dtype).removeprefix("torch.")) not in _KV_DTYPES:
        raise InvalidInput(f"kv_dtype must be one of {', '.join(_KV_DTYPES)}, not {kv_dtype!r}")
    dtype = _KV_DTYPES[name]
    try:
        checkpoint = Weights(folder)
        decoder, identity = load_decoder(
            checkpoint,
            kv_dtype=dtype or torch.float16,
            weights=weights,
            device=device,
            cuda_graphs=cuda_graphs,
        )
    except NotFusable as error:
        reason = str(error)
    else:
        bind = partial(_bind, decoder, checkpoint)
        fused = ChatModel(
            decoder,
            PagedCache,
            ChatTokenizer(folder),
            identity,
            Adapters(adapters, bind),
            context_policy=Windows(decoder.max_context),
        )
        _log.info("Fused path on %s, because its kernels have this whole configuration.", device)
        return fused

    if weights != "auto":
        raise InvalidInput(f"weights={weights!r} needs the fused path, but {reason}; leave it out")
    from tenuto.models import general  # Slow to import.

    model = general.load(folder, device=device, kv_dtype=dtype, adapters=adapters)
    level = logging.INFO if model.cache.remembers else logging.WARNING
    summary = cast("GeneralDecoder", model.decoder).summary
    _log.log(level, "General path on %s, because %s. %s", device, reason, summary)
    return model


def _bind(decoder: Decoder, checkpoint: Weights, adapter: Adapter, scale: float) -> Any:
    places, shape = checkpoint.projections(), checkpoint.architecture.shape
    # Targets such as "q_proj" match a vision tower's layers too.
    modules = [module for module in adapter.updates if not checkpoint.never_runs(module)]
    for module in modules or adapter.updates:
        adapter.require_fit(module, shape(places[module][0]) if module in places else None)
    return decoder.adapter({places[module]: adapter.updates[module] for module in modules}, scale)
