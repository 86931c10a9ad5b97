"""Metrics."""

from hpu_tp.emulator.metrics import MetricNotFound, metric_global, metric_localcontext, metrics_dump
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)
