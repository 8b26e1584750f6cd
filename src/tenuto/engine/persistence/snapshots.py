"""A session as one file: `save` and `load`."""

import os
from collections.abc import Callable
from functools import partial

from tenuto.engine.persistence.residency import Residency
from tenuto.engine.sessions.history import History, Savepoint
from tenuto.engine.sessions.settings import trimmed
from tenuto.errors import OverBudget
from tenuto.memory.budget import format_size
from tenuto.state.snapshot import Recorder
from tenuto.store import ChunkRef, Writer, open_snapshot, writing_snapshot


def save(residency: Residency, history: History, path: str | os.PathLike[str]) -> None:
    # The lock keeps the session's head, and so its spilled chunks, in the store meanwhile.
    with history.lock, residency.reading(history), writing_snapshot(path) as writer:
        # Not `store.get` itself, which would make a private store that may not be needed.
        copy = _copier(lambda ref: residency.store.get(ref), writer)
        recorder = Recorder(residency.loader.objects, writer)
        records = [
            each.record.with_refs(copy)
            if not each.resident and each.record
            else trimmed(recorder.record(each.turn, each.values or {}))
            for each in history.live
        ]
        writer.commit(residency.manifest(history.info, records))


def load(
    residency: Residency,
    history: History,
    path: str | os.PathLike[str],
    keep_turns: int,
    budget_bytes: int,
) -> None:
    """Fill a new session. The file goes through the store, so only its present takes memory."""
    what = f"the snapshot {os.fspath(path)!r}"
    with open_snapshot(path) as snapshot:
        manifest = snapshot.manifest
        residency.check(manifest, what)
        present = manifest.checkpoints[-1]
        # Each mention counts, since a view copies a chunk as often as it is named. Stored chunks
        # have headers, so the budget itself judges what is anywhere near it.
        if (size := sum(ref.size for ref in present.refs())) > 2 * budget_bytes:
            raise OverBudget(
                f"{what} holds {format_size(size)} of state, but the whole budget is "
                f"{format_size(budget_bytes)}; raise `memory`"
            )
        values = residency.loader.load(present, snapshot.get_all)
        history.info = {**history.info, "settings": manifest.info.get("settings", {})}
        with residency.store.writing(*history.key, None, temporary=history.temporary) as writer:
            # Copying checks every chunk, so a file cannot name one that it does not hold.
            copy = _copier(snapshot.get, writer)
            records = [each.with_refs(copy) for each in manifest.checkpoints[-keep_turns - 1 :]]
            history.follow(writer.commit(residency.manifest(history.info, records)))
    *earlier, (turn, _, record) = history.savepoints
    assert record
    residency.loader.register_chunks(values, record)
    history.savepoints = (*earlier, Savepoint(turn, values, record))
    residency.touch(history)


def _copier(read: Callable[[ChunkRef], bytes], writer: Writer) -> Callable[[ChunkRef], ChunkRef]:
    """Gives each chunk to the writer once, however many savepoints name it."""
    copied: dict[bytes, ChunkRef] = {}

    def copy(ref: ChunkRef) -> ChunkRef:
        if ref.digest not in copied:
            copied[ref.digest] = writer.add(partial(read, ref))
        return copied[ref.digest]

    return copy
