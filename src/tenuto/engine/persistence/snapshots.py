"""A session as one file: `save` and `load`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from tenuto.engine.persistence.derived import written
from tenuto.engine.persistence.migration import is_foreign
from tenuto.engine.persistence.residency import Residency
from tenuto.engine.runtime import Runtime
from tenuto.engine.sessions.history import History, Savepoint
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
            else residency.derived.record(recorder, each)
            for each in history.live
        ]
        writer.commit(residency.migration.manifest(history.info, records))


def load(runtime: Runtime, history: History, path: str | os.PathLike[str]) -> None:
    """Fill a new session. The file goes through the store, so only its present takes memory."""
    what = f"the snapshot {os.fspath(path)!r}"
    residency, budget_bytes = runtime.residency, runtime.pool.budget.limit
    with ExitStack() as stack:
        snapshot = stack.enter_context(open_snapshot(path))
        manifest = snapshot.manifest
        records = residency.records(manifest, what)[-runtime.keep_turns - 1 :]
        residency.require_usable(present := records[-1], what)
        # Each mention counts, since a view copies a chunk as often as it is named. Stored chunks
        # have headers, so the budget itself judges what is anywhere near it.
        if (size := sum(ref.size for ref in present.refs())) > 2 * budget_bytes:
            raise OverBudget(
                f"{what} holds {format_size(size)} of state, but the whole budget is "
                f"{format_size(budget_bytes)}; raise `memory`"
            )
        settings = manifest.info.get("settings", {})
        if is_foreign(present):
            read = partial(residency.migration.convert, present, settings, snapshot.get_all, what)
        else:
            read = partial(residency.loader.load, written(present), snapshot.get_all)
        values = stack.enter_context(runtime.loaded(Savepoint(present.turn, None, present), read))
        history.info = {**history.info, "settings": settings}
        with residency.store.writing(*history.key, None, temporary=history.temporary) as writer:
            # Copying checks every chunk, so a file cannot name one that it does not hold.
            copy = _copier(snapshot.get, writer)
            copies = (each.with_refs(copy) for each in records)
            head = writer.commit(residency.migration.manifest(history.info, copies))
            history.follow(head, residency.records(head.manifest, what))
    *earlier, last = history.savepoints
    assert last.record
    if not is_foreign(last.record):  # Or its first turn migrates it again, from the store's chunks.
        residency.loader.register_chunks(values, last.record)
        history.savepoints = (*earlier, last._replace(values=values))
    residency.touch(history)


def _copier(read: Callable[[ChunkRef], bytes], writer: Writer) -> Callable[[ChunkRef], ChunkRef]:
    """Gives each chunk to the writer once, however many savepoints name it."""
    copied: dict[bytes, ChunkRef] = {}

    def copy(ref: ChunkRef) -> ChunkRef:
        if ref.digest not in copied:
            copied[ref.digest] = writer.add(partial(read, ref))
        return copied[ref.digest]

    return copy
