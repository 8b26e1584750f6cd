"""Finds the GGUF file that a name stands for: a path, or a folder or hub name with a tag."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from tenuto.errors import InvalidInput, NotFound
from tenuto.models.gguf.names import models_among, parts_of, tag_of


def in_folder(folder: Path, tag: str | None) -> Path | None:
    """With no tag, the folder's only model. None if there is no tag and no GGUF model."""
    # The parts of a large model often have a folder of their own.
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    models = models_among(path.relative_to(folder).as_posix() for path in paths)
    if tag is None and not models:
        return None
    if tag is None and len(models) > 1:
        raise tag_needed(str(folder), models)
    return folder / (models[0] if tag is None else _choose(str(folder), models, tag))


def on_hub(repository: str, tag: str, revision: str | None) -> Path:
    """The hub is asked only if the cache has no such file."""
    from tenuto.models import hub_cache  # The hub's client is slow to import.

    models = models_among(hub_cache.cached_files(repository, revision))
    if not _tagged(models, tag):
        try:
            models = models_among(hub_cache.list_files(repository, revision))
        except NotFound:
            if not _matching(models, tag):
                raise
    parts = parts_of(_choose(repository, models, tag))
    return hub_cache.find_snapshot(repository, parts, revision=revision) / parts[0]


def tag_needed(place: str, models: Sequence[str]) -> InvalidInput:
    tags = _tags(models)
    example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
    return InvalidInput(
        f"{place} has GGUF files, so name one of them, as in {place}:{example}. "
        f"It has {', '.join(tags)}"
    )


def _choose(place: str, models: Sequence[str], tag: str) -> str:
    if not models:
        raise NotFound(f"{place} has no GGUF model; leave out :{tag}")
    if not (found := _matching(models, tag)):
        raise NotFound(
            f"{place} has no GGUF file for {tag!r:.80}. It has {', '.join(_tags(models))}"
        )
    if len(found) > 1:
        raise InvalidInput(
            f"{place} has several files for {tag}, so name one, as in {place}:{found[0]}. "
            f"They are {', '.join(found)}"
        )
    return found[0]


def _matching(models: Sequence[str], tag: str) -> list[str]:
    """People leave out the UD- that Unsloth puts before its tags."""
    return _tagged(models, tag) or _tagged(models, f"UD-{tag}")


def _tagged(models: Sequence[str], tag: str) -> list[str]:
    """A file's name serves as a tag too."""
    return [name for name in models if name == tag] or [
        name for name in models if tag.upper() in (tag_of(name), PurePosixPath(name).name.upper())
    ]


def _tags(models: Sequence[str]) -> list[str]:
    return sorted({tag_of(name) or name for name in models})
