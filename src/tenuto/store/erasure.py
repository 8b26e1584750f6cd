"""Removes what a store still has of a deleted session."""

from collections.abc import Callable, Collection, Mapping

from tenuto.store.backend import PREFIXES
from tenuto.store.collector import WRITER_DIGITS
from tenuto.store.head import Head, head_key
from tenuto.store.keys import may_belong_to
from tenuto.store.notices import Notices
from tenuto.store.records import new_refs
from tenuto.store.store import Store


def page_digests(head: Head | None) -> set[bytes]:
    """Of the attention pages in any of its savepoints."""
    savepoints = [
        each._replace(objects={n: o for n, o in each.objects.items() if o.kind == "paged_kv"})
        for each in (head.manifest.savepoints if head else ())
    ]
    return {ref.digest for ref in new_refs(savepoints)}


def remove_copies(store: Store, tenant: str, digests: Collection[bytes]) -> None:
    """Remove the tenant's cached prefixes that have the bytes of these chunks."""
    if digests:
        _remove_prefixes(store, lambda key, found: found in digests and may_belong_to(tenant, key))


def remove_tenants_prefixes(store: Store, tenant: str) -> None:
    """All of them, since nothing records the pages of turns that were undone or left behind."""
    notices = store.prefixes.notices if "prefixes" in vars(store) else Notices(store.backend)
    notices.post(tenant)
    _remove_prefixes(store, lambda key, checksum: may_belong_to(tenant, key))


def erase_remains(store: Store, tenant: str, deleted: Mapping[str, Head | None]) -> None:
    """`deleted` has the id of each session, with its last head if that is known."""
    store.gc(erased={head_key(tenant, id) for id in deleted})
    for id, head in deleted.items():
        key = head_key(tenant, id)
        refs = (*head.file.log, *new_refs(head.manifest.savepoints)) if head else ()
        names = {key, *(ref.name for ref in refs if ref.name)}
        store.backend.remove_leftovers(key, {name[:WRITER_DIGITS] for name in names})


def _remove_prefixes(store: Store, is_doomed: Callable[[bytes, bytes], bool]) -> None:
    # From a listing, which has what other processes added too.
    found = {name: _key_and_checksum(name) for name in store.backend.names(PREFIXES)}
    doomed = {name: key for name, (key, checksum) in found.items() if is_doomed(key, checksum)}
    store.backend.remove(PREFIXES, doomed)
    if "prefixes" in vars(store):
        store.prefixes.drop(doomed.values())


def _key_and_checksum(name: str) -> tuple[bytes, bytes]:
    key, _, checksum = name.partition("-")
    return bytes.fromhex(key), bytes.fromhex(checksum)
