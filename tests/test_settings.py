import pytest

from hpu_tp.errors import InputError
from hpu_tp.settings import Settings


def test_defaults_are_safe_and_adaptive():
    settings = Settings.from_env({"PATH": "/bin", "PT_HPU_LAZY_MODE": "1"})
    assert (settings.mode, settings.qk_norm, settings.plan) == ("safe", "adaptive", None)


def test_case_and_spaces_do_not_matter():
    environ = {
        "HPU_TP_MODE": " Auto\r",
        "hpu_tp_qk_norm": "ADAPTIVE",
        "HPU_TP_QK_NORM_TOKENS": " 64 ",
        "HPU_TP_PLAN": " ",
    }
    assert Settings.from_env(environ) == Settings(mode="auto", qk_norm="adaptive", qk_norm_tokens=64)


def test_paths_keep_their_case():
    assert Settings.from_env({"HPU_TP_TRACE": " Traces/Run 1 "}).trace == "Traces/Run 1"


def test_a_plan_implies_auto_unless_a_mode_is_given():
    assert Settings.from_env({"HPU_TP_PLAN": "plan.json"}).mode == "auto"
    assert Settings.from_env({"HPU_TP_PLAN": "plan.json", "HPU_TP_MODE": "off"}).mode == "off"


def test_off_keeps_the_stock_norm_unless_one_is_given():
    assert Settings.from_env({"HPU_TP_MODE": "off"}).qk_norm == "split"
    assert Settings.from_env({"HPU_TP_MODE": "off", "HPU_TP_QK_NORM": "fused"}).qk_norm == "fused"


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"HPU_TP_MODE": "fast"}, "HPU_TP_MODE='fast' is not valid: use one of off, safe, auto"),
        ({"HPU_TP_QK_NORM_TOKENS": "-1"}, "use a whole number, 0 or more"),
        ({"HPU_TP_ISOLATE_BYTES": "4MB"}, "use a whole number, 0 or more"),
        ({"HPU_TP_WATCHDOG": "nan"}, "use a number of seconds above 0"),
        ({"HPU_TP_WATCHDOG": "inf"}, "use a number of seconds above 0"),
        ({"HPU_TP_STRICT": "yes"}, "use 1 or 0"),
        ({"HPU_TP_PLANS": "plan.json"}, r"Did you mean HPU_TP_PLAN\?"),
        ({"HPU_TP_MOED": "auto"}, r"Did you mean HPU_TP_MODE\? The settings are HPU_TP_MODE, HPU_TP_PLAN"),
        ({"HPU_TP_MODE": "auto", "hpu_tp_mode": "off"}, "set twice"),
    ],
)
def test_bad_settings_list_what_is_valid(environ, message):
    with pytest.raises(InputError, match=message):
        Settings.from_env(environ)


@pytest.mark.parametrize("service", ["HPU_TP", "HPU_TP_MINIMAX", "HPU_TP_QK_NORM", "HPU_TP_BROADCAST"])
def test_the_variables_of_a_kubernetes_service_are_not_ours(service):
    endings = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT", "PORT_8000_TCP", "PORT_8000_TCP_ADDR"]
    environ = {f"{service}_{ending}": "8000" for ending in endings}
    assert Settings.from_env(environ | {"HPU_TP_VERSION": "1", "HPU_TP_STRICT": "1"}) == Settings(strict=True)


def test_settings_made_in_code_have_the_same_defaults():
    assert (Settings(plan="plan.json").mode, Settings(mode="off").qk_norm) == ("auto", "split")


def test_settings_made_in_code_are_checked_too():
    with pytest.raises(InputError, match="off, safe, auto"):
        Settings(mode="fast")
