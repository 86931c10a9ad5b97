import pytest

from hpu_tp.errors import InputError
from tests import ranks

# The core's tests, most of which fork their ranks in place of starting Python afresh.
QUICK = (
    *("analysis/*", "collectives/*", "emulator/*", "incidents/*", "plans/*", "tracing/*", "watchdog/*"),
    *("test_bridge.py", "test_hooks.py", "test_layout.py", "test_settings.py"),
)


def pytest_addoption(parser):
    parser.addoption("--emulator-optional", action="store_true", help="skip what this torch cannot emulate")
    parser.addoption("--quick", action="store_true", help="run only the files that take seconds")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and collection_path.match("test_*.py"):
        return not any(collection_path.match(f"tests/{pattern}") for pattern in QUICK)
    return None


def pytest_configure(config):
    if config.getoption("--emulator-optional"):
        from hpu_tp.emulator.unsupported import check_torch

        try:
            check_torch()
        except InputError as error:
            reason = str(error)
            ranks.before_emulating = lambda: pytest.skip(reason)
