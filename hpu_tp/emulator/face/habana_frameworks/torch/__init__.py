"""As with Intel's package, importing this reads the PT_HPU_* flags and gives torch the device "hpu"."""

# ruff: noqa: E402
from hpu_tp.emulator.unsupported import check_torch

check_torch()

import torch

from hpu_tp.emulator.backend import boot
from hpu_tp.emulator.unsupported import missing_attributes

from . import _hpu_C, core, hpu, utils

boot(hpu)

from . import distributed
from .distributed import hccl as _hccl

__getattr__ = missing_attributes(__name__)
