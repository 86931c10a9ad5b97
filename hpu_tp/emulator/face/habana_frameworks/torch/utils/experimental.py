"""The device's generation, and addresses."""

from hpu_tp.emulator.properties import _data_ptr, _get_device_type, is_available, synDeviceType, tune_compiler
from hpu_tp.emulator.unsupported import missing_attributes

from .. import hpu

__getattr__ = missing_attributes(__name__)

_is_available = _is_fp16_supported = is_available
_set_is_dynamic_quantization = _record_params = _reset_device_memory = tune_compiler
