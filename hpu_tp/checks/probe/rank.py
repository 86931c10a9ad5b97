"""What each rank of the probe does. It imports torch late, since that may load the bridge."""

from collections.abc import Iterator

import msgspec

from hpu_tp import bridge
from hpu_tp.checks.probe.cases import ProbeRequest, Raised, Record, Started
from hpu_tp.launch.job import joined_world


def probe_rank(request: ProbeRequest) -> Iterator[Record]:
    bridge.enable_lazy_collectives()
    with joined_world("gaudi"):
        yield from run_experiments(request)


def run_experiments(request: ProbeRequest) -> Iterator[Record]:
    """Call it with the world group ready."""
    import torch

    from hpu_tp.checks.probe import costs, hazards, isolation, launches, rules, tools
    from hpu_tp.tracing.recorder import current_stack

    stack = current_stack()
    # Without lazy collectives no break can be saved, and there is only the rule that says so.
    parts = (launches, hazards, isolation, rules, costs) if stack.group == "lazy" else [rules]
    experiments = dict(experiment for part in parts for experiment in part.experiments(stack))
    with torch.inference_mode():
        tools.warm_up()
        device = torch.get_device_module("hpu").get_device_name()
        yield Started(device, str(torch.__version__), stack, list(experiments))
        for heading in request.remaining(list(experiments)):
            # No rank runs ahead, so a hang or a crash belongs to the first case that some rank has not reported.
            tools.meet_on_host()
            try:
                seen = experiments[heading]()
                bridge.synchronize()
            except Exception as error:
                yield Raised(type(error).__name__)
                raise
            yield msgspec.structs.replace(seen, key=heading.key)
        tools.meet_on_host()
