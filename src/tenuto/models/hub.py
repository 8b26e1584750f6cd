"""Finds a model's files, and reads those that hold JSON."""

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tenuto.errors import InvalidInput, NotFound

Kind = Literal["model", "adapter"]

_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.yaml"]
# Mistral and others also publish their weights in a layout of their own.
_OTHER_LAYOUTS = ["consolidated*", "original/*"]
_CONFIGS = {"model": "config.json", "adapter": "adapter_config.json"}
_ONE = {"model": "a model", "adapter": "an adapter"}


def find_folder(name: str | os.PathLike[str], kind: Kind = "model") -> Path:
    """A folder as it is; for a hub name, the cached copy, downloaded if there is none."""
    try:
        folder = Path(name).expanduser()
        is_folder = folder.is_dir()
    except (OSError, RuntimeError) as error:  # No such home, no permission, or too long a name.
        raise NotFound(f"cannot look for the {kind} {os.fspath(name)!r:.200}: {error}") from error
    if not is_folder:
        if not isinstance(name, str) or name.startswith((".", "/", "~")) or folder.exists():
            raise NotFound(f"there is no {kind} folder {os.fspath(name)!r}")
        folder = _from_hub(name, kind)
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
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise InvalidInput(f"{index} has no weight_map; download the model again")
    return [folder / name for name in sorted(set(map(str, shards.values())))]


def _from_hub(name: str, kind: Kind) -> Path:
    from huggingface_hub import snapshot_download

    # An adapter's repository often holds a merged model too.
    files = _FILES if kind == "model" else ["adapter_config.json", "adapter_model.safetensors"]
    fetch = partial(snapshot_download, name, allow_patterns=files, ignore_patterns=_OTHER_LAYOUTS)
    # The cache comes first: new weights upstream would lock users out of their stored sessions.
    with suppress(Exception):
        folder = Path(fetch(local_files_only=True))
        if _is_whole(folder, kind):
            return folder
    try:
        return Path(fetch())
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise NotFound(
            f"{name!r} is neither a folder nor {_ONE[kind]} that the Hugging Face hub would give "
            f"({cause}); check the name, your connection and `hf auth login`"
        ) from error


def _is_whole(folder: Path, kind: Kind) -> bool:
    """Another program, or an interrupted download, may have fetched only some of the files."""
    weights = weight_files(folder) if kind == "model" else [folder / "adapter_model.safetensors"]
    has_tokenizer = kind == "adapter" or any(folder.glob("tokenizer*"))
    return has_tokenizer and all(path.exists() for path in (*weights, folder / _CONFIGS[kind]))
