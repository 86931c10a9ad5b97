"""Metrics."""

from hpu_tp.emulator.metrics import MetricNotFound, metric_global, metric_localcontext
from hpu_tp.emulator.unsupported import missing_attributes

__all__ = ["MetricNotFound", "metric_global", "metric_localcontext"]
__getattr__ = missing_attributes(__name__)
