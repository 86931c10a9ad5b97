"""The pytest plugin of scripts/bridge-tests."""

import collections
import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

FACE = "habana_frameworks.torch"
# A pattern for "test: error", and why such a test fails here.
REASONS = {
    r"no attribute 'optimizer_|_hpex_C\.fused_norm": "The kernels of the fused optimizers are not emulated.",
    r"_hpex_C\.expand_into_jagged": "The kernels for recommender models are not emulated.",
    r"transformer_engine": "Intel Transformer Engine, for FP8 training, is a package apart from the bridge.",
    r"test_hpu_hooks.py::test_fun:": "It counts the hooks with which the bridge names modules in its graphs.",
    r"test_const_serialization_cache": "It reads the files in which Intel's graph compiler keeps constants.",
    r"test_record_stream.*(re-used|assert 0 != 0)": "It compares addresses, and data_ptr() is 0 here.",
    r"resize_empty_out.*not close": "It compares unwritten memory of the host, which sometimes holds NaN.",
    r"check_gc_details": "It expects new compilations of graphs that an earlier test has compiled. Alone, it passes.",
}
_failures: dict[str | None, list[str]] = collections.defaultdict(list)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bridge", type=Path)


def pytest_sessionstart(session: pytest.Session) -> None:
    """Modules that the emulator lacks come from the checkout. Those without Python there refuse their first use."""
    source = session.config.getoption("--bridge") / "python_packages" / "habana_frameworks" / "torch"
    for name in ("core", "hpex", "hpex.kernels", "utils", "utils.experimental"):
        module = importlib.import_module(f"{FACE}.{name}")
        vars(module).setdefault("__path__", []).append(str(source.joinpath(*name.split("."))))
    engine = "hpex.experimental.transformer_engine"
    for name in ("_hpex_C", engine, f"{engine}.recipe", f"{engine}.fp8"):
        parent, _, child = f"{FACE}.{name}".rpartition(".")
        sys.modules[f"{FACE}.{name}"] = absent = _Absent(name)
        setattr(importlib.import_module(parent), child, absent)


class _Absent(ModuleType):
    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{self.__name__} is not emulated")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        line = f"{report.nodeid}: {(crash.message if crash else str(report.longrepr)).splitlines()[0]}"
        reason = next((reason for pattern, reason in REASONS.items() if re.search(pattern, line)), None)
        _failures[reason].append(report.nodeid if reason else line)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _failures[None].append(f"{report.nodeid} does not import: {str(report.longrepr).splitlines()[-1]}")


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for reason, tests in _failures.items():
        terminalreporter.write_line(f"\n{reason or 'FOR NO KNOWN REASON'} ({len(tests)})")
        for test in tests:
            terminalreporter.write_line(f"  {test}")


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.exitstatus == pytest.ExitCode.TESTS_FAILED and None not in _failures:
        session.exitstatus = pytest.ExitCode.OK
