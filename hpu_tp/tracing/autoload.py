"""torch calls this at the end of its own import, which is how HPU_TP_TRACE reaches a program that never imports us."""

import os


def start_tracing() -> None:
    if any(name.upper() == "HPU_TP_TRACE" for name in os.environ):
        from hpu_tp.settings import Settings
        from hpu_tp.tracing.program import record_program

        if folder := Settings.from_env().trace:
            record_program(folder)
