"""Steps, and the switches for inference."""

from hpu_tp.emulator.properties import tune_compiler
from hpu_tp.emulator.steps import add_step_closure, mark_step
from hpu_tp.emulator.unsupported import missing_attributes

__all__ = ["add_step_closure", "mark_step"]
__getattr__ = missing_attributes(__name__)

hpu_set_env = hpu_set_inference_env = hpu_inference_set_env = hpu_reset_env = hpu_teardown_inference_env = tune_compiler
hpu_initialize = hpu_inference_initialize = tune_compiler
