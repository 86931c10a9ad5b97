"""Steps, and the switches for inference."""

from .quantization import *  # noqa: F403
from .step_closure import add_step_closure, mark_step
