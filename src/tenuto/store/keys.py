"""The keys of cached things. Each begins with its tenant's tag, so that an erase can find them."""

from functools import lru_cache

from tenuto.identity import digest

_MARK = b"tnt\x01"
_TAG_BYTES = 8


def tenant_key(tenant: str, value: object) -> bytes:
    """The root of a tenant's keys for results that depend on `value`."""
    return tag_of(tenant) + digest((tenant, value))[_TAG_BYTES:]


def key_under(parent: bytes, value: object) -> bytes:
    return parent[:_TAG_BYTES] + digest((parent, value))[_TAG_BYTES:]


def may_belong_to(tenant: str, key: bytes) -> bool:
    """A key with no tag, such as a page's digest or one from release 0.1.0, may be anyone's."""
    return not key.startswith(_MARK) or key.startswith(tag_of(tenant))


@lru_cache(maxsize=16)
def tag_of(tenant: str) -> bytes:
    return (_MARK + digest(tenant))[:_TAG_BYTES]
