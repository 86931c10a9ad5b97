"""Intel's device monitor, through which the aice branch of vllm-gaudi looks for idle devices. All of them are."""

from types import SimpleNamespace


def hlmlInit() -> None:
    pass


def hlmlDeviceGetUtilizationRates(device: int) -> SimpleNamespace:
    return SimpleNamespace(aip=0, memory=0)


hlmlShutdown = hlmlInit
hlmlDeviceGetHandleByIndex = hlmlDeviceGetModuleID = int
