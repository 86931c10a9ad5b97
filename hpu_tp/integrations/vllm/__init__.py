"""The vLLM plugin. vLLM imports this file in every process, asked for or not, so it loads nothing heavy."""

import os

from hpu_tp.integrations.vllm.hook_points import logger
from hpu_tp.settings import PREFIX, Settings, given_values, is_setting

_SWITCHES = (f"{PREFIX}MODE", f"{PREFIX}PLAN")


def register() -> None:
    """The `vllm.general_plugins` entry point. Without HPU_TP_MODE or HPU_TP_PLAN it changes nothing."""
    ours = {name.upper(): text for name, text in os.environ.items() if is_setting(name) and text.strip()}
    switches = given_values({name: text for name, text in ours.items() if name in _SWITCHES})
    if not switches:
        if ours:
            logger.warning("hpu_tp ignores %s: set HPU_TP_MODE=safe to turn it on", ", ".join(sorted(ours)))
        return
    from hpu_tp.integrations.vllm.plugin import install

    # The way back must work whatever the other variables hold.
    install(Settings(mode="off") if switches.get("mode") == "off" else Settings.from_env())
