"""Decides, at each call of a compiled layer, whether it runs under its guards."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from hpu_tp.plans import gate
from hpu_tp.replay import direct, internals
from hpu_tp.replay.layers import UNSEEN, Layer, LayerVerdict, find_layers
from hpu_tp.replay.observe import Observer, identical
from hpu_tp.replay.signature import signature_of, tensor_check
from hpu_tp.settings import Settings
from hpu_tp.tracing import notes

_MOST_BUCKETS = 1024
_USUALLY_GUARDED = 3  # A model's first layer has no residual, the second leads the rest, and one more is audited.
_FOLLOWS = LayerVerdict(True, "an earlier layer has passed the same guards in the same step")
_LEADS = LayerVerdict(False, "no earlier layer runs the same compiled code on the same kind of inputs")
_UNSTEADY = LayerVerdict(False, "Dynamo has not run the same compiled code for it twice in a row")


@dataclass(eq=False, slots=True)
class _Kind:
    """One rewritten `forward`, which has guards of its own. Any number of layers may run it."""

    code: CodeType
    seen: Observer = field(default_factory=Observer)  # That of the first call which ran it.
    run: direct.Direct | None = None
    quick_graph: Callable[..., Any] | None = None  # For the calls that run guarded.


@dataclass(slots=True)
class _Note:
    """What a call ran in earlier steps. It is a guess until a guarded call has been seen to run it."""

    signature: Any
    kind: _Kind
    confirmed: bool = False
    check: Callable[..., bool] | None = None


@dataclass(slots=True)
class _Bucket:
    """Steps with one signature, and a note for each of their calls, by its position in the step and its layer."""

    steps: int = 0
    notes: dict[tuple[int, Layer], _Note] = field(default_factory=dict)


@dataclass(slots=True)
class _Step:
    bucket: _Bucket
    thread: int = field(default_factory=threading.get_ident)
    calls: int = 0
    replayed_calls: int = 0
    passed: dict[_Kind, tuple[Any, list[Any]]] = field(default_factory=dict)
    """The kinds whose guards have passed in this step, with the signature and the opaque objects of that call."""


def attach(model: nn.Module, settings: Settings) -> "Replayer":
    """Makes each call of `model.forward` a step, in which the compiled layers inside it may be replayed."""
    if replayer := replayer_of(model):
        return replayer
    replayer = Replayer(model, settings)
    # Unlike a closure, a partial follows the model into a copy or a pickle.
    model.forward = functools.update_wrapper(functools.partial(replayer, model.forward), model.forward)
    return replayer


def replayer_of(model: nn.Module) -> "Replayer | None":
    forward = vars(model).get("forward")
    while forward is not None and not isinstance(getattr(forward, "func", None), Replayer):
        forward = getattr(forward, "__wrapped__", None)
    return forward and forward.func


class Replayer:
    """Ranks need not agree on what it does: a replayed call issues the same collectives as a guarded one."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.frozen = True  # The promise that no layer changes by itself.
        self.context: Callable[[], Any] = tuple  # Returns what the layers read in a step, besides its arguments.
        self.logger = logging.getLogger("hpu_tp")
        self.steps = self.replayed_steps = 0
        self.fallbacks = 0  # Steps that went on guarded, because the first layer of a kind ran other code.
        self.failed_audits = 0
        self._model = model
        self._settings = settings
        self._refusal: str | None = "no step has run yet"
        self._layers: list[Layer] = []
        self._kinds: dict[Hashable, _Kind] = {}
        self._buckets: dict[Hashable, _Bucket] = {}
        self._announced: dict[str, LayerVerdict] = {}
        self._logged: set[tuple[str, LayerVerdict]] = set()
        self._in_step = threading.Lock()
        self._step: _Step | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (None, self._settings), {"_model": self._model, "frozen": self.frozen}

    @property
    def verdicts(self) -> dict[str, LayerVerdict]:
        return {layer.name: layer.verdict for layer in self._layers}

    @property
    def why_not(self) -> str | None:
        """Why steps are not being replayed, as a clause that follows "because". None if they are."""
        verdicts = [layer.verdict for layer in self._layers if layer.runs_in_steps] or [UNSEEN]
        reasons = [verdict.reason for verdict in verdicts if not verdict.replayed]
        if self._refusal or _counts_as_replayed(len(verdicts) - len(reasons), len(reasons)):
            return self._refusal
        return f"a layer keeps its guards when {max(reversed(reasons), key=reasons.count)}"

    def forget(self) -> None:
        """Call it after changing a layer. Every layer then runs guarded until it has been seen again."""
        self._step = None
        self._buckets.clear()
        self._kinds.clear()

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._in_step.acquire(blocking=False):
            return forward(*args, **kwargs)
        try:
            step = self._step = self._begin_step(args, kwargs)
            output = forward(*args, **kwargs)
        finally:
            self._step = None
            self._in_step.release()
        self._announce()
        if step and step.replayed_calls:
            notes.replayed_regions(step.replayed_calls)
            if _counts_as_replayed(step.replayed_calls, step.calls - step.replayed_calls):
                self.replayed_steps += 1
        return output

    def _begin_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Step | None:
        self.steps += 1
        # A model may be compiled at any time. A layer that has not been found just runs guarded.
        is_power_of_two = self.steps.bit_count() == 1
        if is_power_of_two and self.frozen and not internals.why_unfit():
            self._layers = find_layers(self._model, self._layers, self._call)
        self._refusal = self._why_not_this_step()
        if self._refusal:
            for layer in self._layers:
                layer.verdict = LayerVerdict(False, self._refusal)
            return None
        key = signature_of((args, kwargs, self.context()), [], {})
        bucket = self._buckets[key] = self._buckets.pop(key, _Bucket())
        if len(self._buckets) > _MOST_BUCKETS:
            del self._buckets[next(iter(self._buckets))]  # The one that has been unused for longest.
        bucket.steps += 1
        return _Step(bucket)

    def _why_not_this_step(self) -> str | None:
        if not self.frozen:
            return "hpu_tp.optimize was not given frozen=True"
        if not self._layers:
            return internals.why_unfit() or "the model has no list of compiled layers"
        if self._settings.replay_audit == 1:
            return "HPU_TP_REPLAY_AUDIT=1 audits every layer in every step"
        if torch.is_grad_enabled():
            return "gradients are on: call the model under torch.no_grad() or torch.inference_mode()"
        if internals.has_global_hooks():
            return "a forward hook is registered for all modules"
        return gate.replay_refusal(self._settings)

    def _call(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._step
        if step is None or step.thread != threading.get_ident():
            return layer.guarded(*args, **kwargs)
        step.calls += 1
        layer.runs_in_steps = True
        if (resolved := layer.resolve(args)) is None:
            return layer.guarded(*args, **kwargs)
        function, own_args, hooks = resolved
        opaque: list[Any] = []
        form = function.__code__, hooks, len(own_args), tuple(kwargs)
        values = (*args, *kwargs.values())
        place = step.calls, layer
        note = step.bucket.notes.get(place)
        if note and note.check and note.signature[0] == form and note.check(*values):
            signature = note.signature
        else:
            signature = form, signature_of(values, opaque, {})
        if note is None or note.signature != signature:
            output = layer.guarded(*args, **kwargs)
            self._guess(step, place, signature)
            return output

        kind = note.kind
        passed = step.passed.get(kind)
        has_leader = passed is not None and passed[0] == signature and identical(passed[1], opaque)
        is_audited = (step.bucket.steps - step.calls) % self._settings.replay_audit == 0
        if has_leader and note.confirmed and not is_audited:
            layer.verdict = _FOLLOWS
            step.replayed_calls += 1
            kind.run = kind.run or direct.quickest(kind.code, function, len(own_args), tuple(kwargs), kind.seen.inner)
            output = kind.run(function, own_args, kwargs)
            for hook in hooks:
                if (replacement := hook(layer.hooked, args, output)) is not None:
                    output = replacement
            return output

        note.check = note.check or tensor_check(values, signature[1])
        output, ran = _observe(kind, function, functools.partial(layer.guarded, *args, **kwargs))
        if ran is None:
            layer.verdict = LayerVerdict(False, "a profiler or another thread is watching it")
        elif not ran:
            self._ran_other_code(step, layer, note, has_leader)
            self._guess(step, place, signature)
        elif kind.seen.has_break:
            layer.verdict = LayerVerdict(False, "it has a graph break, or a hook that computes")
        else:
            note.confirmed = True
            if not has_leader:
                step.passed[kind] = signature, opaque
                layer.verdict = _LEADS
            note.signature = step.passed[kind][0]  # Notes that share one are quicker to compare.
        return output

    def _guess(self, step: _Step, place: tuple[int, Layer], signature: Any) -> None:
        layer, form = place[1], signature[0]
        code = internals.latest_rewrite(form[0])
        if code is None or len(names := internals.graph_names(code)) != 1:
            step.bucket.notes.pop(place, None)
            layer.verdict = LayerVerdict(False, "it does not begin with a compiled graph")
            return
        kind = self._kinds.setdefault((*names, form), _Kind(code))
        step.bucket.notes[place] = _Note(signature, kind)

    def _ran_other_code(self, step: _Step, layer: Layer, note: _Note, has_leader: bool) -> None:
        layer.verdict = _UNSTEADY
        if note.confirmed and not has_leader:
            self.fallbacks += 1
            step.bucket.notes.clear()
        elif note.confirmed:
            self.failed_audits += 1
            self.forget()
            self.logger.warning("hpu_tp: an audit found that %s had changed. Call forget() on a change.", layer.name)

    def _announce(self) -> None:
        """Tells a recording of each new verdict, and the log of each that it has never had."""
        names: dict[LayerVerdict, list[str]] = {}
        for name, verdict in self.verdicts.items():
            if self._announced.get(name, UNSEEN) != verdict:
                self._announced[name] = verdict
                notes.replay_verdict(name, *verdict)
                if (name, verdict) not in self._logged:
                    self._logged.add((name, verdict))
                    names.setdefault(verdict, []).append(name)
        for verdict, (first, *others) in names.items():
            which = f"{first} and {len(others)} more" if others else first
            action = "replays" if verdict.replayed else "keeps the guards of"
            level = logging.INFO if verdict in (_FOLLOWS, _LEADS, _UNSTEADY) else logging.WARNING
            self.logger.log(level, "hpu_tp %s %s, because %s.", action, which, verdict.reason)


def _observe(kind: _Kind, function: FunctionType, guarded: Callable[[], Any]) -> tuple[Any, bool | None]:
    """The output of a guarded call, and whether it ran this kind's code."""
    observer = Observer(examines=not kind.seen.ran, quick_graph=kind.quick_graph)
    output = observer.call(guarded, function.__globals__, *internals.graph_names(kind.code))
    if not kind.seen.ran:
        kind.seen = observer
        kind.quick_graph = direct.quickest_graph(observer.inner)
    return output, observer.ran


def _counts_as_replayed(replayed: int, guarded: int) -> bool:
    """Whether most were replayed, of the layers that could have been."""
    return replayed > 0 and replayed >= guarded - _USUALLY_GUARDED
