"""Picks the model for a name, and puts it in an engine."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from tenuto.engine.aio import BaseAsyncEngine
from tenuto.engine.engine import BaseEngine
from tenuto.engine.limits import require_room
from tenuto.errors import InvalidInput, import_extra
from tenuto.memory.devices import choose_device, load_on
from tenuto.models.hub import find_file, find_model, is_pipeline, read_json
from tenuto.ops.model import Model, refuse_unknown

ModelSource = str | os.PathLike[str] | Model


def load_model(name: str | os.PathLike[str], *, device: str = "auto", **options: Any) -> Model:
    """The model in a folder or a GGUF file, or with this name on the Hugging Face hub."""
    return _load(name, None, device=device, **options)


def _load(
    name: str | os.PathLike[str], budget: int | None, /, *, device: str = "auto", **options: Any
) -> Model:
    """Under "auto", a GPU that cannot hold the budget too is no use."""
    if device != "auto":
        choose_device(device)  # Before a download that could take minutes.
    path = find_model(name, revision=options.pop("revision", None))
    load: Callable[..., Model]
    config = read_json(path / "config.json") if path.is_dir() and not is_pipeline(path) else {}
    if is_pipeline(path):
        load = import_extra("tenuto.models.video_generation", "video-generation").load
    elif "action_head_cfg" in config:
        load = import_extra("tenuto.models.dreamzero", "robot").load
    else:
        from tenuto.models.chat import load
    parameters = inspect.signature(load).parameters.values()
    known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    refuse_unknown("engine option", options, known)
    for option in ("generator", "lora"):  # A video generator's files may be on the hub too.
        if isinstance(options.get(option), str):
            options[option] = find_file(options[option])

    def load_whole(device: str) -> Model:
        model = load(path, device=device, **options)
        if config.get("model_type") == "smolvlm":
            from tenuto.models.video.loading import with_vision

            model = with_vision(path, model)
        if budget:
            require_room(budget, model)
        return model

    return load_on(device, load_whole)


class Engine(BaseEngine):
    """Holds the sessions of one model: a hub name, a folder, a GGUF file or a `tenuto.ops.Model`.

    A chat model hears through `listen`, a Whisper model, and speaks through `voice`, a Piper one.
    Keywords that the engine does not know, such as `kv_dtype` and `device`, go to the model.
    """

    def _load_model(self, model: ModelSource, options: dict[str, Any], budget: int | None) -> Model:
        stages = {name: options.pop(name, None) for name in ("listen", "voice")}
        if any(stage is not None for stage in stages.values()):
            from tenuto.models.speech.model import load

            return load(lambda: self._load_model(model, options, budget), **stages)
        if isinstance(model, str | os.PathLike):
            return _load(model, budget, **options)
        if not isinstance(model, Model):
            raise InvalidInput(
                f"a model is a hub name, a folder or a tenuto.ops.Model, not {type(model).__name__}"
            )
        if options:
            raise InvalidInput(f"{', '.join(options)} cannot apply to a model already loaded")
        return model


class AsyncEngine(BaseAsyncEngine):
    """`Engine` for asyncio: the same arguments, and the same verbs awaited."""

    def __init__(self, model: ModelSource, **options: Any) -> None:
        super().__init__(Engine(model, **options))
