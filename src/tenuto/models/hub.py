"""Finds a model's files, and reads those that hold JSON."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tenuto.errors import InvalidInput, NotFound
from tenuto.models.gguf import finding
from tenuto.models.gguf.names import is_gguf, model_name, models_among

Kind = Literal["model", "adapter"]

_CONFIGS = {"model": "config.json", "adapter": "adapter_config.json"}
_ONE = {"model": "a model", "adapter": "an adapter"}
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_INDEX = "model.safetensors.index.json"
_PIPELINE = "model_index.json"
_PIPELINE_WEIGHTS = {
    "transformer": "diffusion_pytorch_model.safetensors",
    "vae": "diffusion_pytorch_model.safetensors",
    "text_encoder": "model.safetensors",
}
# transformers reads these where they are, and nearly always finds the same in those we need.
_EXTRAS = (
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "processor_config.json",
)


def find_model(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """As `find_folder`, or a GGUF file. A folder or a hub name may end in a tag, as `:Q4_K_M`."""
    _check_revision(revision)
    place, colon, tag = os.fspath(name).rpartition(":")
    with _looking_for(name, "model"):
        path, file = Path(name).expanduser(), None
        if is_gguf(path) and path.exists():
            file = path
        elif path.is_dir():
            if not (_has_safetensors(path) or is_pipeline(path)):
                file = finding.in_folder(path, None)
        elif place and Path(place).expanduser().is_dir():
            file = finding.in_folder(Path(place).expanduser(), tag)
        elif is_gguf(path) and not colon:
            raise NotFound(
                f"there is no file {os.fspath(name)!r}; one on the hub is named as REPOSITORY:FILE"
            )
    if file and revision is not None:
        raise InvalidInput(f"{os.fspath(name)!r} is on disk, and has no revisions; leave it out")
    if file:
        return file
    if not _is_hub_name(name) or path.exists():
        return find_folder(name, revision=revision)
    if colon:
        return finding.on_hub(place, tag, revision)
    try:
        folder = find_folder(name, revision=revision)
    except NotFound:
        _refuse_untagged(os.fspath(name), revision)
        raise
    if not (_has_safetensors(folder) or is_pipeline(folder)):
        _refuse_untagged(os.fspath(name), revision)
    return folder


def find_folder(
    name: str | os.PathLike[str], kind: Kind = "model", revision: str | None = None
) -> Path:
    """A folder as it is; for a hub name, the cached copy, downloaded if there is none."""
    _check_revision(revision)
    with _looking_for(name, kind):
        folder = Path(name).expanduser()
        is_folder = folder.is_dir()
    if not is_folder:
        if folder.suffix.lower() == ".gguf":
            raise InvalidInput(
                f"{os.fspath(name)!r} is a GGUF file, and tenuto reads only language models from "
                f"those; name the folder or the hub name of the same {kind} in safetensors"
            )
        if not _is_hub_name(name) or folder.exists():
            raise NotFound(f"there is no {kind} folder {os.fspath(name)!r}")
        folder = _from_hub(os.fspath(name), kind, revision)
    elif revision is not None:
        raise InvalidInput(f"{os.fspath(name)!r} is a folder, and has no revisions; leave it out")
    if not (folder / _CONFIGS[kind]).is_file() and not (kind == "model" and is_pipeline(folder)):
        raise NotFound(f"{os.fspath(name)!r} is not {_ONE[kind]}: it has no {_CONFIGS[kind]}")
    return folder


def short_name(name: str) -> str:
    """What to call a model: its hub name, or its own without the folders that it lies in."""
    path, (place, _, tag) = Path(name).expanduser(), name.rpartition(":")
    if path.is_dir():
        return path.resolve().name
    if path.is_file():
        return model_name(path.name) if path.suffix.lower() == ".gguf" else path.name
    return f"{short_name(place)}:{tag}" if place else name


def is_pipeline(folder: Path) -> bool:
    """Whether it is in diffusers' layout, with a folder and a config for each network."""
    return (folder / _PIPELINE).is_file()


def find_file(name: str) -> Path:
    """A path as it is; for REPOSITORY:FILE, the cached copy, downloaded if there is none."""
    repository, colon, file = name.partition(":")
    with _looking_for(name, "model"):
        if (path := Path(name).expanduser()).exists() or not (colon and _is_hub_name(name)):
            return path
    from tenuto.models.hub_cache import find_snapshot  # The hub's client is slow to import.

    return find_snapshot(repository, [file]) / file


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise NotFound(f"cannot read {path} ({error.strerror}); name a model's folder") from error
    except ValueError as error:
        raise InvalidInput(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InvalidInput(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path, name: str = "model.safetensors") -> list[Path]:
    """The one safetensors file, or else the shards that the index names."""
    whole, index = folder / name, folder / f"{name}.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise InvalidInput(f"{index} has no weight_map; download the model again")
    return [folder / name for name in sorted(set(map(str, shards.values())))]


def _check_revision(revision: str | None) -> None:
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise InvalidInput(f"revision is a branch, a tag or a commit, not {revision!r:.80}")


@contextmanager
def _looking_for(name: str | os.PathLike[str], kind: Kind) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # No such home, no permission, or too long a name.
        raise NotFound(f"cannot look for the {kind} {os.fspath(name)!r:.200}: {error}") from error


def _is_hub_name(name: str | os.PathLike[str]) -> bool:
    return isinstance(name, str) and not name.startswith((".", "/", "~"))


def _has_safetensors(folder: Path) -> bool:
    return (folder / "model.safetensors").exists() or (folder / _INDEX).exists()


def _refuse_untagged(repository: str, revision: str | None) -> None:
    """A repository of GGUF files may have a config.json, or not."""
    from tenuto.models import hub_cache  # The hub's client is slow to import.

    files: list[str] = []
    with suppress(NotFound):
        files = hub_cache.cached_files(repository, revision)
        files = hub_cache.list_files(repository, revision)
    if (models := models_among(files)) and not {"model.safetensors", _INDEX} & set(files):
        raise finding.tag_needed(repository, models) from None


def _from_hub(name: str, kind: Kind, revision: str | None) -> Path:
    from tenuto.models.hub_cache import cached_files, find_snapshot  # They are slow to import.

    if kind == "adapter":
        required = [_CONFIGS[kind], "adapter_model.safetensors"]
        template = ["chat_template.jinja", "tokenizer_config.json"]
        return find_snapshot(name, required, extras=template, revision=revision)
    find_pipeline = partial(find_snapshot, name, [_PIPELINE], _pipeline_files, revision=revision)
    if _PIPELINE in cached_files(name, revision):
        return find_pipeline()
    try:
        return find_snapshot(name, [_CONFIGS[kind]], _model_files, _EXTRAS, revision)
    except NotFound:
        with suppress(NotFound):
            return find_pipeline()
        if _PIPELINE not in cached_files(name, revision):
            raise
    return find_pipeline()  # Its download broke off. This goes on with it, or says why not.


def _pipeline_files(folder: Path) -> Iterator[str]:
    """Nothing of a pipeline that would be refused, as Wan 2.2 with its two transformers is."""
    index = read_json(folder / _PIPELINE)
    if str(index.get("_class_name")).startswith("Wan") and not any(
        index.get("transformer_2") or ()
    ):
        yield "tokenizer/tokenizer.json"
        for part, weights in _PIPELINE_WEIGHTS.items():
            yield f"{part}/config.json"
            yield from (f"{part}/{name}" for name in _weight_names(folder / part, weights))


def _weight_names(folder: Path, whole: str) -> Iterator[str]:
    if not (folder / f"{whole}.index.json").exists():
        yield whole
    if not (folder / whole).exists():
        yield f"{whole}.index.json"
        yield from (path.relative_to(folder).as_posix() for path in weight_files(folder, whole))


def _model_files(folder: Path) -> Iterator[str]:
    """What decides a model's output. Each file is in the folder, if it exists, once it is named."""

    def has(name: str) -> bool:
        return (folder / name).exists()

    yield from _weight_names(folder, "model.safetensors")
    config = read_json(folder / "config.json")
    if "action_head_cfg" in config:
        yield from ("experiment_cfg/conf.yaml", "experiment_cfg/metadata.json")
        yield from ("prompts.json", "tokenizer/tokenizer.json")
        return
    yield from ("generation_config.json", "tokenizer_config.json", "tokenizer.json")
    if not has("tokenizer.json"):
        yield from ("tokenizer.model", "vocab.json", "merges.txt")
    if config.get("model_type") in ("smolvlm", "whisper"):
        yield "preprocessor_config.json"
    settings = read_json(folder / "tokenizer_config.json") if has("tokenizer_config.json") else {}
    if config.get("model_type") != "whisper" and not settings.get("chat_template"):
        yield "chat_template.jinja"
