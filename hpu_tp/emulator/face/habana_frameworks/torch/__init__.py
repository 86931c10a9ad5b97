"""As with Intel's package, importing this reads the PT_HPU_* flags and gives torch the device "hpu"."""

# ruff: noqa: E402
from hpu_tp.emulator.unsupported import check_torch, name_missing_attributes

check_torch()

import torch

from hpu_tp.emulator.backend import boot

from . import _hpu_C, core, hpu, utils

boot(hpu)

import habana_frameworks.torch.distributed.hccl
import habana_frameworks.torch.hpex.kernels
import habana_frameworks.torch.hpex.normalization

name_missing_attributes(__name__)
