"""What the names of GGUF files say: their quantisation, and their place in a split model."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

MAGIC = b"GGUF"

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])"
)
_COMPANION = re.compile(r"mmproj|^mtp-|^\.", re.IGNORECASE)
"""Image encoders, drafting heads, and the notes that macOS leaves on a disk."""


def is_gguf(path: Path) -> bool:
    """Ollama names its files by their digests, so a name alone does not tell."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def parts_of(name: str) -> list[str]:
    """The files of the model that this one belongs to, in order."""
    if not (part := _PART.search(name)) or not int(part[2]):
        return [name]
    return [_PART.sub(f"-{i + 1:05}-of-{part[2]}", name) for i in range(int(part[2]))]


def model_name(name: str) -> str:
    """Without the folder, the number of the part and the suffix."""
    return PurePosixPath(_PART.sub("", name)).stem


def tag_of(name: str) -> str | None:
    tags = _TAG.findall(model_name(name).upper())
    return tags[-1] if tags else None


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each model. One that is there both whole and split counts as whole."""
    files = {_PART.sub(r"-00001-of-\2", name) for name in names if _is_model(name)}
    return sorted(name for name in files if not _PART.search(name) or _whole(name) not in files)


def _is_model(name: str) -> bool:
    """A model that was made with calibration data may say so too, but then it has a tag."""
    file = PurePosixPath(name).name.lower()
    is_calibration = "imatrix" in file and not tag_of(name)
    return file.endswith(".gguf") and not (is_calibration or _COMPANION.search(file))


def _whole(name: str) -> str:
    return _PART.sub("", name)
