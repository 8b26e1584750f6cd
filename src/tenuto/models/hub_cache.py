"""Files from the Hugging Face hub, through its client and in its cache.

Each file is asked for by name, as transformers asks, and never through the hub's listing: a mirror
that lags lists a newer commit than the one whose files it serves. A listing only gives the names of
GGUF files, which follow no rule.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, get_cached_repo_tree, hf_hub_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, GatedRepoError, HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tenuto.errors import NotFound

_UNPUBLISHED = (".no_exist", ".tenuto_no_exist")
"""Where the client and we note the files that a commit does not have."""

Needs = Callable[[Path], Iterable[str]]
"""Names the files to have where the hub has them. Each may depend on those named before it."""


def find_snapshot(
    repository: str,
    required: Sequence[str],
    needs: Needs = lambda _: (),
    extras: Sequence[str] = (),
    revision: str | None = None,
) -> Path:
    """The folder of one commit's files, downloaded unless the cache has them all.

    `extras` come with a download, but a cached copy may lack them. With no `revision`, the commit
    is the one first used, since new weights would lock users out of their stored sessions.
    """
    cache = _Cache(repository, required, needs)
    wanted = revision or cache.pinned()
    copies = cache.snapshots(wanted)
    folder = next((each for each in copies if not cache.lack_in(each)), None)
    if folder is None:
        advice = ""
        if copies and (lack := cache.lack_in(copies[0])):
            advice = f". The cache lacks {lack}"
            advice += "" if lack in required else f"; if it needs none, name {copies[0]} instead"
        with _asking(repository, wanted, advice):
            folder = cache.download(wanted, extras)
    if wanted is None and not cache.lack_in(folder):
        cache.pin(folder)
    return folder


def list_files(repository: str, revision: str | None) -> list[str]:
    with _asking(repository, revision):
        return HfApi().list_repo_files(repository, revision=revision)


def cached_files(repository: str, revision: str | None) -> list[str]:
    """With no revision, those of every commit."""
    folders = _Cache(repository).snapshots(revision)
    return [path.relative_to(each).as_posix() for each in folders for path in each.rglob("*")]


@contextmanager
def _asking(repository: str, revision: str | None, advice: str = "") -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise NotFound(
            f"{repository} is gated: ask for access at {constants.ENDPOINT}/{repository}, and then "
            "run `hf auth login`"
        ) from error
    except Exception as error:  # The hub's errors depend on its HTTP client.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise NotFound(
            f"{repository!r} is not a folder, and the Hugging Face hub would not give it at "
            f"{revision or 'main'} ({cause}); check the name, your connection and `hf auth login`"
            + advice
        ) from error


class _Cache:
    """One repository's part of the hub's cache, with two kinds of note of our own in it."""

    def __init__(
        self, repository: str, required: Sequence[str] = (), needs: Needs = lambda _: ()
    ) -> None:
        try:
            validate_repo_id(repository)
        except HFValidationError as error:
            raise NotFound(f"{repository!r:.200} is neither a folder nor a hub name") from error
        self._repository, self._required, self._needs = repository, required, needs
        name = repo_folder_name(repo_id=repository, repo_type="model")
        self._root = Path(constants.HF_HUB_CACHE) / name

    @property
    def _pin(self) -> str:
        """As a ref, it also keeps `hf cache prune` from deleting the commit."""
        return f"tenuto/{Path(self._required[0]).name}"

    def pinned(self) -> str | None:
        return self._commit_of(self._pin)

    def pin(self, folder: Path) -> None:
        with suppress(OSError):  # No one moves the refs of a read-only cache either.
            path = self._root / "refs" / self._pin
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := self._root / f".pin-{os.getpid()}").write_text(folder.name)
            draft.replace(path)

    def snapshots(self, revision: str | None) -> list[Path]:
        """With no revision, any will do: main's, and then the latest to be downloaded."""
        parent = self._root / "snapshots"
        commit = self._commit_of(revision or "main") or revision
        found = [each for each in parent.glob("*") if revision is None or each.name == commit]
        return sorted(found, key=lambda each: (each.name != commit, -each.stat().st_mtime))

    def lack_in(self, folder: Path) -> str | None:
        """Another program, or an interrupted download, may have fetched only some of the files."""
        for name in self._required:
            if not (folder / name).exists():
                return name
        for name in self._needs(folder):
            if not ((folder / name).exists() or self._is_unpublished(folder.name, name)):
                return name
        return None

    def download(self, revision: str | None, extras: Sequence[str]) -> Path:
        first = self._fetch(self._required[0], revision)
        folder = first.parents[self._required[0].count("/")]

        def fetch(name: str) -> None:
            if not (folder / name).exists() and self._fetch(name, revision) != folder / name:
                raise NotFound("it changed on the hub during the download, so try again")

        for name in self._required:
            fetch(name)
        for names in (self._needs(folder), extras):
            for name in names:
                try:
                    fetch(name)
                except OSError as error:
                    if not _is_404(error):
                        raise
                    self._note_unpublished(folder.name, name)
        return folder

    def _fetch(self, name: str, revision: str | None) -> Path:
        return Path(hf_hub_download(self._repository, name, revision=revision))

    def _commit_of(self, ref: str) -> str | None:
        path = self._root / "refs" / ref
        return path.read_text() if path.is_file() else None

    def _note_unpublished(self, commit: str, name: str) -> None:
        """The client notes this only if the 404 names its commit, and a mirror's may not."""
        if ".safetensors" not in name:  # Weights that are missing are looked for again.
            with suppress(OSError):
                path = self._root / ".tenuto_no_exist" / commit / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()

    def _is_unpublished(self, commit: str, name: str) -> bool:
        if any((self._root / notes / commit / name).exists() for notes in _UNPUBLISHED):
            return True
        with suppress(CachedRepoTreeNotFoundError):  # Only a download by listing leaves one.
            listing = get_cached_repo_tree(self._repository, revision=commit)
            return all(each.path != name for each in listing)
        return False


def _is_404(error: BaseException) -> bool:
    """A mirror's lacks the hub's error code, so the client reports it as the cause of another."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(each is not None and each.status_code == 404 for each in responses)
