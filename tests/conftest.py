import zlib

import pytest

from tests.support.backends import why_no_cuda

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail, instead of skipping, if CUDA cannot start")
    parser.addoption(
        "--spread",
        type=int,
        default=1,
        metavar="N",
        help="on CUDA, take one in N rows of the tables that the emulated device runs too",
    )
    parser.addoption("--online", action="store_true", help="also run the tests that download models or packages")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_row = len(parameters) > 1 and "cuda" in (parameters.get("backend"), parameters.get("device"))
        return is_row and zlib.crc32(item.nodeid.encode()) % config.getoption("--spread")

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs through CuPy; skipped without a CUDA device")
    config.addinivalue_line("markers", "online: downloads; skipped without --online")


def pytest_runtest_setup(item):
    if item.get_closest_marker("online") and not item.config.getoption("--online"):
        pytest.skip("it downloads; give --online")
    if item.get_closest_marker("cuda") and why_no_cuda():
        (pytest.fail if item.config.getoption("--require-cuda") else pytest.skip)(why_no_cuda())


@pytest.fixture(autouse=True)
def _default_device(monkeypatch):
    monkeypatch.delenv("GPU_EP_DEVICE", raising=False)


@pytest.fixture(params=["emulated", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "emulated", CUDA])
def backend(request):
    return request.param
