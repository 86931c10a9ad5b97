"""It counts lines run, which a loaded machine cannot change. benchmarks/analysis.py times the same traces."""

import itertools
import sys

import pytest

from hpu_tp.analysis.explain import explain
from tests.analysis.shapes import SHAPES, trace_of


def lines_run(trace):
    lines, previous = itertools.count(), sys.gettrace()

    def count(*_):
        next(lines)
        return count

    sys.settrace(count)
    try:
        explain([trace], 2**20)
    finally:
        sys.settrace(previous)
    return next(lines)


@pytest.mark.parametrize("shape", SHAPES)
def test_work_grows_no_faster_than_the_trace(shape, monkeypatch):
    monkeypatch.setattr("hpu_tp.analysis.advice._LONGEST_OVERLAP", 8)
    # Linear work grows 5 times, n log n work 6.7 times, and quadratic work 25 times.
    assert lines_run(trace_of(shape, 500)) < 5.5 * lines_run(trace_of(shape, 100))
