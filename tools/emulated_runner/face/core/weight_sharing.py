"""Runners only compare types with this class. The emulator wraps no parameter."""

import torch


class HabanaParameterWrapper(torch.nn.Parameter):
    pass
