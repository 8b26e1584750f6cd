"""Loads a checkpoint with transformers' own classes, and never with code that it brings."""

import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers
from blake3 import blake3
from safetensors import safe_open
from torch import nn
from transformers.integrations import hub_kernels
from transformers.utils import logging as transformers_logging

from tenuto.errors import InvalidInput
from tenuto.identity import tensor_bytes
from tenuto.models.fused.checkpoint import locate_tensors
from tenuto.models.general.network import Network
from tenuto.models.hub import read_json, weight_files
from tenuto.models.mapped import detach_from_files

_log = logging.getLogger("tenuto.models")

# Settings that say where a checkpoint came from, or how to decode: none changes a logit.
_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache", "task_specific_params"}


def load_network(folder: Path, device: str) -> Network:
    """The weights keep the checkpoint's dtype, so that there is never a converted copy."""
    _require_built_in(folder, read_json(folder / "config.json"))
    locate_tensors(folder)  # For its clearer errors.
    try:
        with quietly():
            module, report = _load(folder)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InvalidInput(
            f"transformers {transformers.__version__} cannot load {folder} as a causal language "
            f"model: {type(error).__name__}: {cause}"
        ) from error
    # transformers would fill these in at random.
    if wrong := {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}:
        raise InvalidInput(
            f"{folder} lacks a tensor {min(wrong)} of the right shape; its weights and its "
            "config.json must describe the same model"
        )
    unused = report["unexpected_keys"]
    linears = {name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    # A bias or a scale that transformers would leave out, as against a part that text never uses.
    if ignored := [name for name in unused if name.rpartition(".")[0] in linears]:
        raise InvalidInput(
            f"{folder} has an unknown tensor {min(ignored)}; its weights and its config.json "
            "must describe the same model"
        )
    if unused:
        _log.warning("%s: %d tensors are not used, such as %s", folder, len(unused), min(unused))
    module = module.requires_grad_(False).to(device)
    detach_from_files(module)
    try:
        with quietly():
            return Network(module)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidInput(f"{folder} does not run on text alone: {error}") from error


def identify(folder: Path) -> dict[str, str]:
    """From the files, since what transformers makes of them changes with its version."""
    weights = blake3()
    for name, path in sorted(locate_tensors(folder).items()):
        with safe_open(path, "pt") as file:  # Anew for each, which then leaves memory.
            tensor = file.get_tensor(name)
        weights.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        weights.update(tensor_bytes(tensor).data)
    config = read_json(folder / "config.json")
    settings = json.dumps({key: config[key] for key in config.keys() - _INCIDENTAL}, sort_keys=True)
    return {"weights": weights.hexdigest(), "config": blake3(settings.encode()).hexdigest()}


@contextmanager
def unchanging(folder: Path) -> Iterator[None]:
    """Loading and identifying each read the files, and must find the same in them."""

    def stamps() -> list[tuple[int, int, int]]:
        stats = (path.stat() for path in weight_files(folder) if path.exists())
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]

    before = stamps()
    yield
    if stamps() != before:
        raise InvalidInput(f"the weights in {folder} changed while they were loading; try again")


def without_hub_code() -> AbstractContextManager[object]:
    """Some layers fetch kernels as they load or first run, and no option stops them all."""
    refusal = FileNotFoundError("it needs a kernel from the hub, and tenuto never fetches code")
    return patch.object(hub_kernels, "get_kernel_hub", side_effect=refusal, create=True)


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars, or its advice on kernels and on what is tried here."""
    verbosity = transformers_logging.get_verbosity()
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity(logging.ERROR)
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()


def _require_built_in(folder: Path, config: dict[str, Any]) -> None:
    kind, names = config.get("model_type"), config.get("architectures") or []
    names = names if isinstance(names, list) else [names]
    classes = [getattr(transformers, str(name), None) for name in names]
    is_known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    if config.get("auto_map") and not (is_known and classes and all(classes)):
        raise InvalidInput(
            f"{folder} needs code of its own (auto_map in config.json), which is never run; "
            "use a checkpoint of an architecture that transformers has"
        )
    if not is_known:
        raise InvalidInput(
            f"config.json has model_type = {kind!r}, which transformers "
            f"{transformers.__version__} does not have; upgrade it, or name another model"
        )
    cannot_generate = any(each and not hasattr(each, "generate") for each in classes)
    if cannot_generate or config.get("is_encoder_decoder"):
        raise InvalidInput(
            f"{folder} holds a {names[0] if names else kind}, which is not a causal language "
            "model; name a decoder-only model"
        )


def _load(folder: Path) -> Any:
    """The model, and transformers' report on its weights."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # A config may name kernels on the hub here, which are code too. None picks a built-in one,
    # but PyTorch's fused attention leaves out Gemma 2's cap on the scores.
    is_capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    config._attn_implementation = "eager" if is_capped else None
    config._experts_implementation = None
    for part in config, config.get_text_config(decoder=True):
        quantised = getattr(part, "quantization_config", None)
        if isinstance(quantised, dict) and quantised.get("quant_method") in ("fp8", "mxfp4"):
            quantised["dequantize"] = True  # Their kernels are all on the hub.
    # Some multimodal models, such as Mistral 3, have no class for text alone.
    is_whole = "text_config" in config.sub_configs and (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto = (
        transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    )
    loaded: Any = auto.from_pretrained(
        folder,
        config=config,
        dtype="auto",
        trust_remote_code=False,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return loaded
