import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# These tests compare bits, which only the CPU promises. `python -m tests.gpu` is for a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """A shell's background job inherits an ignored SIGINT, and so would the commands under test."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection():
    gc.disable()  # Imports make millions of objects that last, and each search would visit them.


def pytest_collection_modifyitems(items):
    """The manual's examples take longest, and would leave the other workers idle at the end."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports each of its frozen objects as a leak.


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """Where `tenuto serve` records robots' episodes."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data that sits beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference data folder ../shared is absent")
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything that the tests need, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("TENUTO_FORBID_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.tiny_models import tiny_llama

    return tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    """One token a byte, and 8 KiB a page."""
    from tenuto.api import load_model

    return load_model(tiny_folder)


@pytest.fixture(scope="session")
def smollm():
    from tenuto.api import load_model

    return load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
