"""A session as one file: `save` and `load`."""

import os
from collections.abc import Callable
from functools import partial

from tenuto.engine.history import Checkpoint, History
from tenuto.engine.residency import Residency
from tenuto.state.snapshot import Read, record
from tenuto.store import CheckpointRecord, ChunkRef, Writer, open_snapshot, writing_snapshot


def save(residency: Residency, history: History, path: str | os.PathLike[str]) -> None:
    # The lock keeps the session's head, and so its spilled chunks, in the store meanwhile.
    with history.lock, writing_snapshot(path) as writer:
        copy = _copier(lambda ref: residency.store.get(ref), writer)
        checkpoints = tuple(
            each._replace(
                record=copy(each.record)
                if each.values is None and each.record
                else record(residency.loader.objects, each.turn, each.values or {}, writer)
            )
            for each in history.live
        )
        writer.commit(residency.manifest(history.info, checkpoints))


def load(
    residency: Residency, history: History, path: str | os.PathLike[str], keep_turns: int
) -> None:
    """Fill a new session. The file goes through the store, so only its present takes memory."""
    key = history.tenant, history.id
    with open_snapshot(path) as snapshot:
        manifest = snapshot.manifest
        residency.check(manifest, f"the snapshot {os.fspath(path)!r}")
        history.info = {**history.info, "settings": manifest.info.get("settings", {})}
        present = manifest.checkpoints[-1]
        in_file = {ref.digest: ref for each in present.objects.values() for ref in each.chunks}
        with residency.store.writing(*key, None, temporary=history.temporary) as writer:
            # Copying checks every chunk, so a file cannot name one that it does not hold.
            copy = _copier(snapshot.get, writer)
            *earlier, last = map(copy, manifest.checkpoints[-keep_turns - 1 :])
            values = residency.loader.load(last, lambda ref: snapshot.get(in_file[ref.digest]))
            checkpoints = (
                *(Checkpoint(each.turn, None, each) for each in earlier),
                Checkpoint(last.turn, values, last),
            )
            history.head = writer.commit(residency.manifest(history.info, checkpoints))
    history.checkpoints = checkpoints
    residency.touch(history)


def _copier(read: Read, writer: Writer) -> Callable[[CheckpointRecord], CheckpointRecord]:
    copied: dict[bytes, ChunkRef] = {}

    def copy_chunk(ref: ChunkRef) -> ChunkRef:
        if ref.digest not in copied:
            copied[ref.digest] = writer.add(partial(read, ref), None)
        return copied[ref.digest]

    def copy(checkpoint: CheckpointRecord) -> CheckpointRecord:
        objects = {
            name: each._replace(chunks=tuple(map(copy_chunk, each.chunks)))
            for name, each in checkpoint.objects.items()
        }
        return checkpoint._replace(objects=objects)

    return copy
