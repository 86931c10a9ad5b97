"""Decides, at each call of a compiled layer, between its guards and its recording."""

import collections
import functools
import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from hpu_tp.plans import gate, trial_gate
from hpu_tp.replay.inputs import Inputs, NotReplayableError, thread_modes, torch_state
from hpu_tp.replay.layers import Layer, LayerVerdict, find_layers
from hpu_tp.replay.loop import Loop
from hpu_tp.replay.observe import Observation, can_observe, observe
from hpu_tp.replay.recording import Before, Recording, record
from hpu_tp.replay.snapshots import CAN_WATCH
from hpu_tp.replay.watch import GRAPH_PREFIX, SHARED, Watch
from hpu_tp.settings import Settings
from hpu_tp.tracing import notes

_MOST_KEYS = 1024
_NEW_KEYS_IN_A_ROW = 32  # After these, a key must come twice before a call with it is observed.
_SURVEYS_IN_A_ROW = 8  # After these, with nothing replayed, the model is left alone, for longer each time.
_PROVED = LayerVerdict(True, "it is one graph, which takes only the layer's inputs and tensors that the layer holds")

_Bucket = dict[Hashable, Recording | str]
"""For one key of the shared inputs: by layer and key, a recording or the reason why there is none."""


class Hints(NamedTuple):
    """What an adapter knows of its runner. The defaults assume nothing."""

    skips_step: Callable[[], bool] = bool
    """Whether this step just runs guarded."""
    inert: Callable[[Any], bool] = lambda value: False
    """Picks out objects whose insides cannot change a layer's result, and the code of hooks that do nothing."""
    plain_loop: tuple[nn.Module, str] | None = None
    """A module and the name of its list of layers, if it only calls them in turn and nothing else in a step changes
    them. Their state is then examined once in a step, and not at each call."""
    logger: logging.Logger = logging.getLogger("hpu_tp")


def attach(model: nn.Module, settings: Settings, hints: Hints | None = None) -> "Replayer":
    """Makes each call of `model.forward` a step, in which the compiled modules inside it may be replayed."""
    if replayer := replayer_of(model):
        return replayer
    replayer = Replayer(model, settings, hints)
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

    def __init__(self, model: nn.Module, settings: Settings, hints: Hints | None = None) -> None:
        self.steps = self.replayed_steps = self.replayed_calls = self.audits = 0
        self.stopped: str | None = None
        """Why replay has turned itself off."""
        self._model, self._settings = model, settings
        self._hints = hints or Hints()
        self._loop = Loop(*self._hints.plain_loop) if self._hints.plain_loop else None
        self._layers: list[Layer] = []
        self._watch: Watch | None = None
        self._buckets: dict[Hashable, _Bucket] = {}
        self._graph_counts: dict[int, tuple[dict[str, Any], int, int]] = {}
        self._epoch = self._since_audit = self._surveys = self._rest_until = 0
        self._news: list[Layer] = []
        self._logged: set[tuple[str, LayerVerdict]] = set()
        # The rest is about the step in progress.
        self._in_step = threading.Lock()
        self._thread: int | None = None
        self._first_call = self._audited = False
        self._shared: tuple[Inputs, _Bucket] | None = None
        self._torch_states: dict[Hashable, object] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (None, self._settings), {"_model": self._model}

    @property
    def verdicts(self) -> dict[str, LayerVerdict]:
        return {layer.name: layer.verdict for layer in self._layers}

    def forget(self) -> None:
        """Drops the recordings, and with them every reference to a weight or a cache."""
        self._watch = None
        self._drop_recordings()

    def restart(self) -> None:
        """Turns replay on again after an audit has turned it off."""
        self.stopped = None
        self.forget()

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or self.stopped or not self._in_step.acquire(blocking=False):
            return forward(*args, **kwargs)
        calls = self.replayed_calls
        try:
            self._begin_step()
            output = forward(*args, **kwargs)
        finally:
            self._thread = self._shared = None
            self.replayed_calls += self._loop.leave() if self._loop else 0
            self._in_step.release()
            self._end_step(self.replayed_calls - calls)
        return trial_gate.replayed_output(output) if self.replayed_calls > calls else output

    def _begin_step(self) -> None:
        self.steps += 1
        self._audited = False
        # A model may be compiled at any time. A layer that has not been found just runs guarded.
        if self.steps & (self.steps - 1) == 0 or self.steps % _MOST_KEYS == 0:
            self._find_layers()
        if not self._layers or self.steps < self._rest_until:
            return
        if refusal := gate.replay_refusal(self._settings) if CAN_WATCH else "replay needs CPython 3.10 to 3.12":
            self.forget()
            self._judge(self._layers, False, refusal)
        elif not self._hints.skips_step():
            self._thread, self._first_call = threading.get_ident(), True
            self._torch_states.clear()
            if self._loop:
                self._loop.enter(self._epoch)

    def _end_step(self, replayed_calls: int) -> None:
        if replayed_calls:
            self.replayed_steps += 1
            self._surveys = 0
            trial_gate.note_replayed_step()
            notes.replayed_regions(replayed_calls)
        self.audits += self._audited
        self._since_audit += bool(replayed_calls or self._audited)
        if self._since_audit >= self._settings.replay_audit - (self._epoch == 0):
            self._epoch, self._since_audit = self._epoch + 1, 0
        if self._news:
            self._announce()

    def _find_layers(self) -> None:
        if (found := find_layers(self._model, self._layers, self._call)) != self._layers:
            self._layers = found
            self.forget()
            if self._loop:
                self._loop.serve(found)

    def _call(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._thread != threading.get_ident() or layer.index is None:
            return layer.guarded(*args, **kwargs)
        loop, previous = self._loop, None
        if loop:
            previous, loop.last = loop.last, None
        if (identified := self._identify(layer, layer.index, args, kwargs)) is None:
            self._shared = None
            return layer.guarded(*args, **kwargs)
        inputs, bucket, key = identified
        recording = bucket.get(key)
        if isinstance(recording, Recording) and (run := recording.run):
            if recording.overlaps and not recording.overlaps_as_recorded(inputs.values):
                recording = None
            elif layer.audited == self._epoch:
                if recording.writes_shared:
                    self._shared = None
                if not layer.verdict.replayed:
                    self._judge([layer], *_PROVED)
                self.replayed_calls += 1
                output = run(inputs.values)
                if loop:
                    loop.follow(previous, layer, None if kwargs else args, inputs, recording, output)
                return output
        shared, self._shared = self._shared, None
        if isinstance(recording, str) or not self._worth_observing(layer, hash((id(bucket), key)), recording):
            return layer.guarded(*args, **kwargs)
        before = Before(inputs)
        call = functools.partial(layer.guarded, *args, **kwargs)
        seen = observe(call, self._hints.inert, layer.rewritten.values() if recording or layer.ran_a_graph else ())
        layer.ran_a_graph = seen.graph is not None
        try:
            outcome = self._outcome(layer, seen, before, auditing=bool(recording and recording.run))
            self._learn(layer, outcome, bucket, key, recording)
            if isinstance(outcome, Recording) and not outcome.writes_shared and self._buckets:
                self._shared = shared
        except Exception as error:  # The call has run, and the other ranks go on.
            self._stop(f"recording {layer.name} raised {error!r}")
        return seen.output

    def _identify(
        self, layer: Layer, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Inputs, _Bucket, Hashable] | None:
        """The call's live values and its key, if its layer's state is as it was."""
        try:
            examined = self._shared or self._examine(index)
            if examined is None and self._first_call and self._survey():
                examined = self._examine(index)
            self._first_call = False
            if examined is None:
                self._thread = None
                return None
            shared, bucket = examined
            inputs = Inputs(shared.watch, index, shared)
            inputs.key += index, len(args), *kwargs
            inputs.add((*args, *kwargs.values(), *shared.watch.sections[index].read_places()))
            return inputs, bucket, tuple(inputs.key)
        except NotReplayableError as error:
            self._judge([layer], False, str(error))
        except Exception as error:  # The layers may hold objects of any kind.
            self._stop(f"examining {layer.name} raised {error!r}")
        return None

    def _examine(self, index: int) -> tuple[Inputs, _Bucket] | None:
        """The inputs that all layers share, or None if their state has changed."""
        modes = thread_modes()
        if modes not in self._torch_states:
            self._torch_states[modes] = torch_state()
        if (watch := self._watch) is None or watch.change:
            return None
        if self._loop:
            sections = [watch.whole if self._first_call else watch.sections[SHARED]]
        else:
            sections = [watch.sections[SHARED], watch.sections[index]]
        if not all(section.unchanged() for section in sections):
            watch.end()
            return None
        if any(len(namespace) != size for namespace, size, _ in self._graph_counts.values()):
            self._count_graphs()
        inputs = Inputs(watch, SHARED)
        inputs.add(watch.sections[SHARED].read_places())
        key = (modes, self._torch_states[modes], *inputs.key)
        if (bucket := self._buckets.get(key)) is None:
            bucket = _put(self._buckets, key, {}, _MOST_KEYS)
        if self._loop:
            self._shared = inputs, bucket
        return inputs, bucket

    def _survey(self) -> bool:
        """Takes the layers' state as it is now, unless that has kept changing."""
        self._surveys += 1
        rests, since_resting = divmod(self._surveys, _SURVEYS_IN_A_ROW)
        if self._watch and not since_resting:
            self._judge(self._layers, False, f"{self._watch.change} keeps changing")
            self._rest_until = self.steps + _SURVEYS_IN_A_ROW ** (rests + 2)
            self.forget()
            return False
        roots = [(layer.name, (layer.guarded, layer.module)) for layer in self._layers]
        self._watch = Watch(roots, self._hints.inert, self._watch)
        self._drop_recordings()
        return True

    def _count_graphs(self) -> None:
        """A new graph may serve inputs that an old one did, and may be the answer to a change that nobody saw."""
        for ident, (namespace, _, before) in list(self._graph_counts.items()):
            count = sum(name.startswith(GRAPH_PREFIX) for name in list(namespace))
            self._graph_counts[ident] = namespace, len(namespace), count
            if before not in (count, -1):
                self._drop_recordings()

    def _drop_recordings(self) -> None:
        self._buckets.clear()
        self._shared = None
        if self._loop:
            self._loop.last = None
        for layer in self._layers:
            layer.forget()

    def _worth_observing(self, layer: Layer, mark: int, recording: Recording | None) -> bool:
        layer.new_keys = 0 if recording or mark in layer.keys_met else layer.new_keys + 1
        _put(layer.keys_met, mark, None, _MOST_KEYS)
        if layer.new_keys > _MOST_KEYS:  # Not sooner, since a warm-up runs each of its buckets once.
            self._judge([layer], False, "the shapes or Python values among its inputs differ at every call")
        return layer.new_keys <= _NEW_KEYS_IN_A_ROW and can_observe()

    def _outcome(self, layer: Layer, seen: Observation, before: Before, auditing: bool) -> Recording | str | None:
        """A recording, the reason why there can be none, or None if this call does not tell."""
        watch = before.inputs.watch
        if seen.obstacle or seen.graph is None or seen.rewritten is None:
            return seen.obstacle
        if not (auditing or all(watch.sections[owner].unchanged() for owner in (SHARED, before.inputs.owner))):
            watch.end()
            return None
        code, namespace, name = seen.rewritten
        if watch.extend(code, namespace, set(map(type, before.inputs.values))):
            self._drop_recordings()
        if id(namespace) not in self._graph_counts:
            self._graph_counts[id(namespace)] = namespace, 0, -1
            self._count_graphs()
        try:
            recording = record(seen, before, layer.constants)
        except NotReplayableError as error:
            return str(error)
        layer.rewritten[name] = seen.rewritten
        return recording

    def _learn(
        self, layer: Layer, outcome: Recording | str | None, bucket: _Bucket, key: Hashable, earlier: Recording | None
    ) -> None:
        """A guarded call makes a recording, confirms it, or audits a confirmed one."""
        # The guards of two graphs may both pass, and then Dynamo takes the one that it has used last.
        other_graph = earlier and isinstance(outcome, Recording) and outcome.graph is not earlier.graph
        if earlier and earlier.run and not other_graph:
            self._audited, layer.audited = True, self._epoch
            if outcome != earlier:
                self._stop(f"an audit found that {layer.name} no longer does what was recorded")
        elif earlier and outcome == earlier:
            earlier.confirm()
            self._judge([layer], *_PROVED)
        elif outcome is None:
            bucket.pop(key, None)
        elif isinstance(outcome, str) and outcome != layer.verdict.reason:
            bucket.pop(key, None)  # It gets another try: a signal handler or a finalizer may have cut in.
            self._judge([layer], False, outcome)
        else:
            if earlier and isinstance(outcome, Recording) and not other_graph and outcome.overlaps == earlier.overlaps:
                outcome = "two calls with the same inputs did different things"
            if isinstance(outcome, str):
                self._judge([layer], False, outcome)
            _put(bucket, key, outcome, _MOST_KEYS * len(self._layers))

    def _stop(self, reason: str) -> None:
        self.stopped, self._thread = reason, None
        self.forget()
        self._judge(self._layers, False, reason)
        self._logged |= {(layer.name, layer.verdict) for layer in self._layers}
        trial_gate.note_replay_failure(reason)
        self._hints.logger.error("hpu_tp: replay is now off, because %s. docs/replay.md says what that means.", reason)

    def _judge(self, layers: list[Layer], replayed: bool, reason: str) -> None:
        for layer in layers:
            if layer.verdict != (replayed, reason):
                layer.verdict = LayerVerdict(replayed, reason)
                self._news.append(layer)

    def _announce(self) -> None:
        names = collections.defaultdict(list)
        for layer in dict.fromkeys(self._news):
            notes.replay_verdict(layer.name, *layer.verdict)
            if (layer.name, layer.verdict) not in self._logged:
                self._logged.add((layer.name, layer.verdict))
                names[layer.verdict].append(layer.name)
        self._news.clear()
        for verdict, (first, *others) in names.items():
            which = first + (f" and {len(others)} more" if others else "")
            level, action = (logging.INFO, "replays") if verdict.replayed else (logging.WARNING, "keeps the guards of")
            self._hints.logger.log(level, "hpu_tp %s %s, because %s.", action, which, verdict.reason)


def _put(table: dict[Any, Any], key: Hashable, value: Any, limit: int) -> Any:
    if len(table) >= limit and key not in table:
        del table[next(iter(table))]
    table[key] = value
    return value
