"""Names the site of each collective, and holds `auto` to what the plan allows there."""

import functools
import logging
import os
import sys
from pathlib import PurePath

from hpu_tp.analysis.rules import CAUTION, Verdict
from hpu_tp.collectives import steps
from hpu_tp.plans import sightings as seen
from hpu_tp.plans.plan import Plan, model_misfit

logger = logging.getLogger("hpu_tp")

# Saved plans hold the names that this list leads to.
_PLUMBING = (
    *("torch.", "habana_frameworks.", "contextlib."),
    *("hpu_tp.collectives.", "hpu_tp.integrations.", "hpu_tp.tracing."),
    *("vllm.distributed.", "vllm_gaudi.distributed.", "sglang.srt.distributed."),
)


def current_site() -> str:
    """`model.py:57#3` is the step's third collective from that line. Outside a step, the line is one site."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_plumbing(frame.f_globals.get("__name__")):
        frame = frame.f_back
    line = f"{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"
    occurrence = steps.count_occurrence(line)
    return f"{line}#{occurrence}" if occurrence else line


@functools.cache
def _is_plumbing(module: str | None) -> bool:
    return f"{module}.".startswith(_PLUMBING)


@functools.cache
def _file_name(path: str) -> str:
    return PurePath(path).name


class SiteGate:
    """All Communicators of a process that follow one plan share its gate, so they fall back together and say so once.

    Without a plan it allows everything, and is there to report the sites to `verify` or `tune`.
    """

    def __init__(self, plan: Plan | None, path: str | None, rank: int) -> None:
        self.misfit: str | None = None
        self._plan, self._path, self._rank = plan, path, rank
        self._folder = os.environ.get(seen.FOLDER_VARIABLE)
        self._dry_run = bool(os.environ.get(seen.DRY_RUN_VARIABLE))
        self._reported: set[seen.SiteSeen] = set()
        self._models_checked = 0
        self._warned = False

    def report(self, sighting: seen.Sighting) -> None:
        if self._folder:
            seen.write_sighting(self._folder, self._rank, sighting)

    def fall_back(self, reason: str) -> None:
        if self.misfit is None:
            self.misfit = reason
            self.report(seen.FellBack(reason))
            logger.warning(
                "hpu_tp: rank %d falls back to mode safe, because the plan %s does not fit: %s. Run hpu-tp tune again.",
                *(self._rank, self._path, reason),
            )

    def has_fallen_back(self) -> bool:
        """A model may come after its groups, as in vLLM, so this can change."""
        if self._models_checked < len(steps.optimized_models):
            self._check_models()
        return self.misfit is not None

    def limit(self, site: str, verdict: Verdict) -> Verdict:
        """The more cautious of `verdict` and the plan's."""
        if self.has_fallen_back():
            return "keep"
        plan = self._plan
        if plan is None:
            return verdict
        if site not in plan.sites:
            return self._keep_unverified(f"does not cover {site}")
        if plan.models and not steps.optimized_models and "#" in site:
            return self._keep_unverified(f"is for {plan.models[0]}, but no model has gone through hpu_tp.optimize")
        return max(verdict, plan.sites[site].verdict, key=CAUTION.__getitem__)

    def settle(self, site: str, verdict: Verdict, rule: str) -> Verdict:
        """Notes the site's final verdict, and returns the one to act on."""
        if self._folder and (sighting := seen.SiteSeen(site, verdict, rule)) not in self._reported:
            self._reported.add(sighting)
            self.report(sighting)
        return "keep" if self._dry_run else verdict

    def _check_models(self) -> None:
        models = steps.optimized_models[self._models_checked :]
        self._models_checked += len(models)
        for model in models:
            self.report(seen.ModelSeen(model))
        if self._plan and (reason := model_misfit(self._plan, models)):
            self.fall_back(reason)

    def _keep_unverified(self, reason: str) -> Verdict:
        if not self._warned:
            self._warned = True
            logger.warning(
                "hpu_tp: the plan %s %s. Sites that it did not verify keep their breaks.", self._path, reason
            )
        return "keep"
