"""Finds a model's files, and reads those that hold JSON."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from tenuto.errors import InvalidInput, NotFound

Kind = Literal["model", "adapter"]

_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.yaml"]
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


def _from_hub(name: str, kind: Kind) -> Path:
    from huggingface_hub import snapshot_download

    # An adapter's repository often holds a merged model too.
    files = _FILES if kind == "model" else ["adapter_config.json", "adapter_model.safetensors"]
    # The cache comes first: new weights upstream would lock users out of their stored sessions.
    with suppress(Exception):
        folder = Path(snapshot_download(name, allow_patterns=files, local_files_only=True))
        if _is_whole(folder, kind):
            return folder
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise NotFound(
            f"{name!r} is neither a folder nor {_ONE[kind]} that the Hugging Face hub would give "
            f"({cause}); check the name, your connection and `hf auth login`"
        ) from error


def _is_whole(folder: Path, kind: Kind) -> bool:
    """Another program, or an interrupted download, may have fetched only some of the files."""
    shards = sorted(folder.glob("*.safetensors"))
    count = shards[-1].stem.rpartition("-of-")[2] if shards else ""
    has_weights = len(shards) == int(count) if count.isdigit() else bool(shards)
    has_tokenizer = kind == "adapter" or any(folder.glob("tokenizer*"))
    return has_weights and has_tokenizer and (folder / _CONFIGS[kind]).exists()
