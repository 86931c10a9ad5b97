"""Steps, and the switches for inference."""

from hpu_tp.emulator.unsupported import missing_attributes

from .quantization import *  # noqa: F403
from .step_closure import add_step_closure, mark_step

__getattr__ = missing_attributes(__name__)
