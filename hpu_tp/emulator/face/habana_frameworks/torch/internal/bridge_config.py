"""The flags that can change while a program runs."""

from hpu_tp.emulator.steps import env_setting, get_pt_compile_only_mode
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)
