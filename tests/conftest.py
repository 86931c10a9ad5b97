import pytest

from hpu_tp.errors import InputError
from tests import ranks


def pytest_addoption(parser):
    parser.addoption("--emulator-optional", action="store_true", help="skip what this torch cannot emulate")


def pytest_configure(config):
    if config.getoption("--emulator-optional"):
        from hpu_tp.emulator.unsupported import check_torch

        try:
            check_torch()
        except InputError as error:
            reason = str(error)
            ranks.before_emulating = lambda: pytest.skip(reason)
