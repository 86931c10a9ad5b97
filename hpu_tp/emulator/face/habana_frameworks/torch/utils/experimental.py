"""The device's generation, and addresses."""

from hpu_tp.emulator.properties import _data_ptr, _get_device_type, synDeviceType, tune_compiler
from hpu_tp.emulator.unsupported import missing_attributes

__all__ = ["_data_ptr", "_get_device_type", "synDeviceType"]
__getattr__ = missing_attributes(__name__)

_set_is_dynamic_quantization = tune_compiler
