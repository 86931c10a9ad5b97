"""The switches for inference, which tell Intel's graph compiler what is constant."""

from hpu_tp.emulator.properties import tune_compiler
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)

hpu_set_env = hpu_set_inference_env = hpu_inference_set_env = hpu_reset_env = hpu_teardown_inference_env = tune_compiler
hpu_initialize = hpu_inference_initialize = _mark_params_as_const = _check_params_as_const = tune_compiler
