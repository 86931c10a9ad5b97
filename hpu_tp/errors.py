"""The errors that hpu_tp raises on purpose. Each message names the cause and the remedy."""


class HpuTpError(Exception):
    """A check failed or the ranks cannot go on. The command exits with status 1."""


class InputError(HpuTpError, ValueError):
    """A setting, an argument or a file is wrong. The command exits with status 2."""
