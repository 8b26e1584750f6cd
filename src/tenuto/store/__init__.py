"""Checksummed chunks and versioned manifests, in a folder, a bucket or one file.

This layer deals in opaque bytes and JSON. docs/storage-format.md specifies them.
"""

from tenuto.store.collector import Collected
from tenuto.store.head import Head, Listing
from tenuto.store.prefixes import PrefixTier
from tenuto.store.records import (
    Bytes,
    ChunkRef,
    Encode,
    Manifest,
    ObjectRecord,
    SavepointRecord,
    Target,
    Writer,
)
from tenuto.store.snapshot import Snapshot, open_snapshot, writing_snapshot
from tenuto.store.store import Store
from tenuto.store.writer import Unsettled

__all__ = [
    "Bytes",
    "ChunkRef",
    "Collected",
    "Encode",
    "Head",
    "Listing",
    "Manifest",
    "ObjectRecord",
    "PrefixTier",
    "SavepointRecord",
    "Snapshot",
    "Store",
    "Target",
    "Unsettled",
    "Writer",
    "open_snapshot",
    "writing_snapshot",
]
