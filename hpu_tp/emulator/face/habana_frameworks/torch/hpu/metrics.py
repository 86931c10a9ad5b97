"""Metrics."""

from hpu_tp.emulator.metrics import metric_global, metric_localcontext
