"""Intel's extension cannot be installed here, so these use stand-ins. tests/integrations/vllm uses the real one."""

import subprocess
import sys
import types

import pytest

from hpu_tp.integrations import extension


@pytest.mark.parametrize("package", ["vllm_gaudi.extension", "vllm_hpu_extension"])
def test_our_counters_join_those_of_the_runners_own_profiler(monkeypatch, package):
    recorded = []

    class Profiler:
        def record_counter(self, ts, counter):
            recorded.append((ts, counter))

    monkeypatch.setitem(sys.modules, f"{package}.profiler", types.SimpleNamespace(HabanaHighLevelProfiler=Profiler))
    runners_own, counters = Profiler(), {"ours": 1}
    extension.add_counters({"replaced": 0})
    extension.add_counters(counters)
    runners_own.record_counter(10, {"batch": 4})
    counters["ours"] = 2
    runners_own.record_counter(20, {"batch": 8})

    assert recorded == [(10, {"batch": 4, "ours": 1}), (20, {"batch": 8, "ours": 2})]


class OlderConfig:
    def __getattr__(self, name):
        raise AssertionError(f"no setting {name}")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, None),
        (OlderConfig(), None),
        (types.SimpleNamespace(row_parallel_chunks=1, row_parallel_chunk_threshold=8192), None),
        (types.SimpleNamespace(row_parallel_chunks=4, row_parallel_chunk_threshold=8192), (4, 8192)),
    ],
    ids=["not made yet", "older", "off", "on"],
)
def test_its_settings_are_read_without_being_created(monkeypatch, config, expected):
    monkeypatch.setitem(sys.modules, "vllm_gaudi.extension.runtime", types.SimpleNamespace(RUNTIME_CONFIG=config))
    assert extension.row_parallel_chunking() == expected


def test_the_entry_point_loads_neither_torch_nor_a_runner_unless_asked():
    script = (
        "import importlib.metadata as m, sys;"
        "m.entry_points(group='vllm.general_plugins')['hpu_tp'].load()();"
        "print([name for name in sys.modules if name.startswith(('torch', 'vllm', 'habana'))])"
    )
    output = subprocess.run([sys.executable, "-c", script], env={}, capture_output=True, text=True, timeout=60)
    assert (output.stdout, output.stderr) == ("[]\n", "")
