"""The vLLM plugin. vLLM imports this file in every process, asked for or not, so it loads nothing heavy."""

import os

from hpu_tp.errors import InputError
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

    install(_way_back(ours) if switches.get("mode") == "off" else Settings.from_env())


def _way_back(variables: dict[str, str]) -> Settings:
    """`off` must start whatever the other variables hold. It heeds only the watchdog's, to tell whose a hang is."""
    name = f"{PREFIX}WATCHDOG"
    try:
        return Settings(mode="off", **given_values({name: variables.get(name, "")}))
    except InputError as error:
        logger.warning("hpu_tp starts no watchdog: %s", error)
        return Settings(mode="off")
