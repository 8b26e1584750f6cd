import os
import secrets

import pytest

from tests.store.s3_server import BUCKET, find_weed, s3_server


@pytest.fixture(scope="session")
def s3_environment():
    if not (weed := find_weed()):
        pytest.skip("SeaweedFS (weed) is not installed; docs/architecture.md says how to get it")
    with s3_server(weed) as environment:
        yield environment


@pytest.fixture
def bucket(s3_environment, monkeypatch):
    """The URL of an empty store on the S3 server."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/stores/{secrets.token_hex(4)}"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture(params=["folder", "bucket"])
def location(request):
    return request.getfixturevalue(request.param)
