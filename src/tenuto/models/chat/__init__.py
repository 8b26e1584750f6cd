"""Chat on a decoder-only language model: on fused kernels if they know it, else on its own code."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from tenuto.errors import InvalidInput, require_bool
from tenuto.kernels.runner import Decoder
from tenuto.models.adapters import Adapters, Source
from tenuto.models.chat.model import ChatModel
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.chat.window import Windows
from tenuto.models.fused import Checkpoint, NotFusable, Weights, load_decoder
from tenuto.models.fused.kv_range import KVRange
from tenuto.models.fused.lora import place_updates
from tenuto.models.peft import Adapter
from tenuto.models.text.cache.paged import PagedCache
from tenuto.models.text.cache.recurrent import RecurrentCache

if TYPE_CHECKING:
    from tenuto.models.general.decoder import GeneralDecoder

_KV_DTYPES = {"auto": None, "float16": torch.float16, "float32": torch.float32}

_log = logging.getLogger("tenuto.models")


def load(
    path: Path,
    *,
    device: str = "cpu",
    kv_dtype: str | torch.dtype = "auto",
    weights: str = "auto",
    adapters: Mapping[str, Source] | None = None,
    cuda_graphs: bool = True,
    speculate: bool = True,
) -> ChatModel:
    """`path` is a folder in Hugging Face's layout, or a GGUF file."""
    require_bool("speculate", speculate)
    if (name := str(kv_dtype).removeprefix("torch.")) not in _KV_DTYPES:
        raise InvalidInput(f"kv_dtype must be one of {', '.join(_KV_DTYPES)}, not {kv_dtype!r}")
    dtype, is_gguf = _KV_DTYPES[name], path.is_file()
    try:
        checkpoint, tokenizer = _open_gguf(path) if is_gguf else (Weights(path), None)
        kv_range = None if dtype else checkpoint.kv_range()
        is_narrow = kv_range is not None and kv_range.fits_float16
        decoder, identity = load_decoder(
            checkpoint,
            kv_dtype=dtype or (torch.float16 if is_narrow else torch.float32),
            weights=weights,
            device=device,
            cuda_graphs=cuda_graphs,
        )
    except NotFusable as error:
        reason = str(error)
    else:
        bind = partial(_bind, decoder, checkpoint, kv_range if is_narrow else None)
        recurs = checkpoint.architecture.delta_net is not None
        former = partial(_former_identities, path, identity, dtype)
        fused = ChatModel(
            decoder,
            RecurrentCache if recurs else PagedCache,
            tokenizer or ChatTokenizer(path),
            identity,
            Adapters(adapters, bind),
            context_policy=None if recurs else Windows(decoder.max_context),
            former_identities=tuple if is_gguf else former,
            speculates=speculate and decoder.device == "cpu",
            has_experts=checkpoint.architecture.experts is not None,
        )
        _log.info("Fused path on %s, because its kernels have this whole configuration.", device)
        return fused

    if weights != "auto":
        raise InvalidInput(f"weights={weights!r} needs the fused path, but {reason}; leave it out")
    from tenuto.models import general  # Slow to import.

    model = general.load(path, device=device, kv_dtype=dtype, adapters=adapters)
    level = logging.INFO if model.cache.is_incremental else logging.WARNING
    summary = cast("GeneralDecoder", model.decoder).summary
    _log.log(level, "General path on %s, because %s. %s", device, reason, summary)
    return model


def _open_gguf(path: Path) -> tuple[Checkpoint, ChatTokenizer]:
    """Both are checked before any weight is read."""
    # These import this package's tokenizer.
    from tenuto.models.gguf.file import GGUFFile
    from tenuto.models.gguf.tokenizer import read_tokenizer
    from tenuto.models.gguf.weights import GGUFWeights

    file = GGUFFile(path)
    checkpoint, tokenizer = GGUFWeights(file), ChatTokenizer(read_tokenizer(file))
    file.metadata.clear()  # The vocabulary takes tens of megabytes as Python's strings.
    return checkpoint, tokenizer


def _former_identities(
    folder: Path, identity: Mapping[str, str], kv_dtype: torch.dtype | None
) -> Iterator[Mapping[str, str]]:
    """Under which release 0.1.0 stored sessions for these files and options."""
    weights = identity["dtype"].rpartition("=")[2]
    if kv_dtype is None:
        yield {**identity, "dtype": f"kv=float16 weights={weights}"}
    if weights == "auto":
        from tenuto.models import general  # Slow to import.

        yield from general.identities(folder, kv_dtype)


def _bind(
    decoder: Decoder,
    checkpoint: Checkpoint,
    kv_range: KVRange | None,
    adapter: Adapter,
    scale: float,
) -> Any:
    lora = place_updates(checkpoint, adapter)
    if kv_range:
        kv_range.require_float16(lora, scale)
    return decoder.adapter(lora, scale)
