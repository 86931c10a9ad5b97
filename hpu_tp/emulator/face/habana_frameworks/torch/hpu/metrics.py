"""Metrics."""

from hpu_tp.emulator.metrics import MetricNotFound, metric_global, metric_localcontext, metrics_dump
