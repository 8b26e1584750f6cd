"""Finds a model's files, and reads those that hold JSON."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from tenuto.errors import InvalidInput, NotFound

Kind = Literal["model", "adapter"]

_CONFIGS = {"model": "config.json", "adapter": "adapter_config.json"}
_ONE = {"model": "a model", "adapter": "an adapter"}
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_INDEX = "model.safetensors.index.json"
# transformers reads these where they are, and nearly always finds the same in those we need.
_EXTRAS = (
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "processor_config.json",
)


def find_folder(
    name: str | os.PathLike[str], kind: Kind = "model", revision: str | None = None
) -> Path:
    """A folder as it is; for a hub name, the cached copy, downloaded if there is none."""
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise InvalidInput(f"revision is a branch, a tag or a commit, not {revision!r:.80}")
    try:
        folder = Path(name).expanduser()
        is_folder = folder.is_dir()
    except (OSError, RuntimeError) as error:  # No such home, no permission, or too long a name.
        raise NotFound(f"cannot look for the {kind} {os.fspath(name)!r:.200}: {error}") from error
    if not is_folder:
        if folder.suffix.lower() == ".gguf":
            raise InvalidInput(
                f"{os.fspath(name)!r} is a GGUF file, which tenuto cannot read; name the folder or "
                f"the hub name of the same {kind} in safetensors"
            )
        if not isinstance(name, str) or name.startswith((".", "/", "~")) or folder.exists():
            raise NotFound(f"there is no {kind} folder {os.fspath(name)!r}")
        folder = _from_hub(name, kind, revision)
    elif revision is not None:
        raise InvalidInput(f"{os.fspath(name)!r} is a folder, and has no revisions; leave it out")
    if not (folder / _CONFIGS[kind]).is_file():
        raise NotFound(f"{os.fspath(name)!r} is not {_ONE[kind]}: it has no {_CONFIGS[kind]}")
    return folder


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


def weight_files(folder: Path) -> list[Path]:
    """The one safetensors file, or else the shards that the index names."""
    whole, index = folder / "model.safetensors", folder / _INDEX
    if whole.exists() or not index.exists():
        return [whole]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise InvalidInput(f"{index} has no weight_map; download the model again")
    return [folder / name for name in sorted(set(map(str, shards.values())))]


def _from_hub(name: str, kind: Kind, revision: str | None) -> Path:
    from tenuto.models.hub_cache import find_snapshot  # The hub's client is slow to import.

    if kind == "adapter":
        required = [_CONFIGS[kind], "adapter_model.safetensors"]
        template = ["chat_template.jinja", "tokenizer_config.json"]
        return find_snapshot(name, required, extras=template, revision=revision)
    return find_snapshot(name, [_CONFIGS[kind]], _model_files, _EXTRAS, revision)


def _model_files(folder: Path) -> Iterator[str]:
    """What decides a model's output. Each file is in the folder, if it exists, once it is named."""

    def has(name: str) -> bool:
        return (folder / name).exists()

    if not has(_INDEX):
        yield "model.safetensors"
    if not has("model.safetensors"):
        yield _INDEX
        yield from (path.relative_to(folder).as_posix() for path in weight_files(folder))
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
