"""A program that starts ranks of its own runs as the launcher's one rank, so that the launcher cleans up after it.

It must not inherit that rank's variables. `python -m hpu_tp.launch.own_ranks COMMAND...` runs any command so.
"""

import json
import os
import subprocess
import sys

_SAVED = "_HPU_TP_OUTER_VARIABLES"
_LAUNCHERS_VARIABLES = (
    *("RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "GLOO_SOCKET_IFNAME"),
)


def saved_variables() -> dict[str, str]:
    """To add to the environment of that rank."""
    return {_SAVED: json.dumps({name: os.environ.get(name) for name in _LAUNCHERS_VARIABLES})}


def restore_variables() -> None:
    for name, value in json.loads(os.environ.pop(_SAVED, "{}")).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


if __name__ == "__main__":
    restore_variables()
    status = subprocess.call(sys.argv[1:], stdin=subprocess.DEVNULL)
    sys.exit(status if status >= 0 else 128 - status)
