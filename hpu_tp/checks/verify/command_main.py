"""Runs a command as the launcher's one rank, so that the launcher's cleaning up covers it.

The first argument gives the variables that the launcher changed their own values back. The command may be a launcher.
"""

import json
import os
import subprocess
import sys

if __name__ == "__main__":
    variables = {**os.environ, **json.loads(sys.argv[1])}
    restored = {name: value for name, value in variables.items() if value is not None}
    status = subprocess.call(sys.argv[2:], env=restored, stdin=subprocess.DEVNULL)
    sys.exit(status if status >= 0 else 128 - status)
