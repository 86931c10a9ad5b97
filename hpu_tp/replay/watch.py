"""Finds all the state that the layers can read: their attributes, and the classes and globals that their code names."""

import collections
import dis
import enum
import functools
import gc
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from hpu_tp.replay.snapshots import MISSING, WHOLE, Section, Snapshot

SHARED = -1
"""The owner of whatever several layers reach. Other owners are the layers' indices."""
GRAPH_PREFIX = "__compiled_fn"
"""Dynamo keeps each compiled graph under such a name, among the globals of the code that it rewrote."""
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...), range, torch.dtype, torch.device})

_SEQUENCES = (list, set, collections.deque, types.CellType)
_WRAPPERS = (types.MethodType, property, staticmethod, classmethod, functools.partial, functools.cached_property)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "habana_frameworks", "numpy", "hpu_tp"}
_RECORD_MODULES = {"types", "argparse", "collections", "os", "_thread"}  # Where the standard library holds plain data.
# Nothing in these can change a forward pass without gradients, and each module has nine of them.
_BOOKKEEPING = {name for name in vars(nn.Module()) if re.search("backward|state_dict|persistent|kwargs|always", name)}
_SHORT = 16  # A longer tuple or list is taken to hold weights, as the experts' do.


def is_library(module: str | None) -> bool:
    """Whether the module's own state, such as a logger's or a process group's, is no part of a model."""
    name = module or ""
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("hpu_tp.models.")


def has_readable_state(value: object) -> bool:
    module = type(value).__module__
    if isinstance(value, enum.Enum | type | types.ModuleType | types.FunctionType):
        return False
    return isinstance(value, nn.Module) or module in _RECORD_MODULES or not is_library(module)


def has_slots(value: object) -> bool:
    return any(vars(kind).get("__slots__") for kind in type(value).__mro__)


def forward_hooks(holder: object) -> list[dict[int, Any]]:
    """The tables of a module's hooks, or of the global ones."""
    return [table for name, table in vars(holder).items() if re.fullmatch(r"_(global_)?forward_(pre_)?hooks", name)]


class Watch:
    """The state of some layers at one moment. `inert` picks out objects whose insides are known not to matter."""

    def __init__(
        self, roots: Sequence[tuple[str, Iterable[Any]]], inert: Callable[[Any], bool], earlier: "Watch | None" = None
    ) -> None:
        self.owners: dict[int, int] = {}
        """By the id of every tensor and object that was reached."""
        self.sections = [Section() for _ in range(len(roots) + 1)]
        self.whole = Section()
        self.inert = inert
        self.change: str | None = None
        """What has ended this watch."""
        self._varying: dict[int, tuple[Any, set[Hashable]]] = earlier._varying if earlier else {}
        self._reached: list[Any] = []  # Ids are unique only among living objects.
        self._snapshots: dict[int, Snapshot] = {}
        self._instances: list[tuple[object, type]] = []
        self._addresses: list[tuple[torch.Tensor, int]] = []
        self._names = {"forward"}
        self._unnamed: dict[str, list[tuple[Any, str]]] = collections.defaultdict(list)
        self._codes: set[tuple[int, int]] = set()
        self._extensions: list[tuple[types.CodeType, dict[str, Any], list[type]]] = []
        self._pending: list[tuple[Any, int, str]] = []
        self._push(forward_hooks(nn.modules.module), SHARED, "torch's global hooks")
        self._pending += [(root, index, name) for index, (name, group) in enumerate(roots) for root in group]
        self._walk()
        for extension in earlier._extensions if earlier else ():
            self.extend(*extension)
        self._varying = {}

    def extend(self, code: types.CodeType, namespace: dict[str, Any], classes: Iterable[type]) -> bool:
        """Adds the code that Dynamo ran for a call, and the classes of its inputs. Returns whether keys now differ."""
        classes = [kind for kind in classes if id(kind) not in self.owners]
        self._push(classes, SHARED, "")
        if not (self._follow_code(code, namespace) or self._pending):
            return False
        self._extensions.append((code, namespace, classes))
        places = [section.places for section in self.sections]
        self._walk()
        return places != [section.places for section in self.sections]

    def end(self) -> None:
        """Notes what has changed, for the next watch. By the next step it may have changed back."""
        if self.change is None:
            changes = (snapshot.describe(key) for snapshot in self._snapshots.values() for key in snapshot.changes())
            self.change = next(changes, "the class of an object or the memory of a tensor")
            self._varying = self._varying_now()

    def _varying_now(self) -> dict[int, tuple[Any, set[Hashable]]]:
        """Data that has changed once is expected to change again, so it moves from the watch to the key."""
        varying = {}
        for ident, snapshot in self._snapshots.items():
            container, held, keys = snapshot.container, snapshot.held, set(snapshot.varying)
            for key in snapshot.changes():
                if key is not WHOLE:
                    old, new = held.get(key), container.get(key)
                    is_first_value = (
                        old is None and type(new) not in SCALARS
                    )  # Much is made on first use, and then stays.
                    if _is_data(old) and _is_data(new) and not is_first_value:
                        keys.add(key)
                elif not isinstance(container, dict) and _is_data(held) and _is_data(gc.get_referents(container)):
                    keys.add(key)
            if keys:
                varying[ident] = container, keys
        return varying

    def _walk(self) -> None:
        owners = self.owners
        while self._pending:
            value, owner, label = self._pending.pop()
            before = owners.get(id(value))
            if before in (owner, SHARED):
                continue
            if before is None:
                self._reached.append(value)
            owner = owners[id(value)] = owner if before is None else SHARED
            if not self.inert(value):
                self._visit(value, owner, label, first=before is None)
        self._fill_sections()

    def _visit(self, value: Any, owner: int, label: str, first: bool) -> None:
        if isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, owner)
        elif isinstance(value, tuple | frozenset):
            self._push(value, owner, label)
            self._push([type(value)], SHARED, label)
        elif isinstance(value, _WRAPPERS):
            self._push(gc.get_referents(value), owner, label)
        elif isinstance(value, dict):
            self._visit_dict(value, owner, label)
        elif isinstance(value, _SEQUENCES):
            self._push(self._snapshot(value, label).held, owner, label)
        elif isinstance(value, torch.Tensor):
            if first and value.layout is torch.strided and type(value) in (torch.Tensor, nn.Parameter):
                self._addresses.append((value, value.data_ptr()))
            if vars(value):  # Functions among its attributes serve to load it, and may lead anywhere.
                self.owners[id(vars(value))] = owner
                self._push(
                    [x for x in self._snapshot(vars(value), label).held.values() if not callable(x)], owner, label
                )
            return
        elif isinstance(value, threading.local) and has_readable_state(value):
            self._snapshot(value, label).varying.add(WHOLE)
            return
        if has_readable_state(value) and not isinstance(value, tuple):
            if first:
                self._instances.append((value, type(value)))
            self._push([type(value)], SHARED, label)
            self._push([getattr(value, "__dict__", None)], owner, label)
            if has_slots(value) and not isinstance(value, dict):
                self._push(self._snapshot(value, label).held, owner, label)

    def _push(self, values: Collection[Any], owner: int, label: str) -> None:
        owners, many = self.owners, len(values) > _SHORT
        for value in values:
            if many and type(value) is torch.Tensor:  # Too many for their addresses to be read at each step.
                if owners.setdefault(id(value), owner) != owner:
                    owners[id(value)] = SHARED
            elif type(value) not in SCALARS:
                self._pending.append((value, owner, label))

    def _snapshot(self, container: Any, label: str, **options: Any) -> Snapshot:
        if id(container) not in self._snapshots:
            varying = self._varying.get(id(container), (None, set()))[1]
            self._snapshots[id(container)] = Snapshot(container, label, varying, **options)
        return self._snapshots[id(container)]

    def _visit_dict(self, table: dict[Any, Any], owner: int, label: str) -> None:
        for key, value in self._snapshot(table, label).held.items():
            if type(value) not in SCALARS and key not in _BOOKKEEPING:
                hidden = key in ("_modules", "_parameters", "_buffers") or str(key).startswith(("_orig", "_torchdyn"))
                self._pending.append((value, owner, label if hidden else f"{label}.{key}"))

    def _visit_class(self, kind: type) -> None:
        """All its attributes are watched, but only those that some code names are followed."""
        self.owners[id(kind)] = SHARED
        if kind.__module__ == "builtins":
            return
        self._push(kind.__bases__, SHARED, "")
        (table,) = gc.get_referents(vars(kind))
        self.owners[id(table)] = SHARED
        held = self._snapshot(table, kind.__name__, writable=False).held
        for name, value in () if is_library(kind.__module__) else held.items():
            if name in self._names or name in ("__call__", "__getattr__", "__getitem__", "__enter__", "__iter__"):
                self._pending.append((value, SHARED, f"{kind.__name__}.{name}"))
            else:
                self._unnamed[name].append((value, f"{kind.__name__}.{name}"))

    def _visit_function(self, function: types.FunctionType, owner: int) -> None:
        label = function.__qualname__
        self._push([getattr(function, "__wrapped__", None)], owner, label)
        if not is_library(function.__globals__.get("__name__")):
            self._push([function.__closure__, function.__defaults__, function.__kwdefaults__], owner, label)
            self._follow_code(function.__code__, function.__globals__)

    def _follow_code(self, code: types.CodeType, namespace: dict[str, Any]) -> bool:
        """Returns whether that added anything."""
        if (id(code), id(namespace)) in self._codes:
            return False
        self._codes.add((id(code), id(namespace)))
        self._reached.append(code)
        loaded, attributes, imported = _names_in(code)
        for name in attributes - self._names:
            self._names.add(name)
            self._pending += [(value, SHARED, label) for value, label in self._unnamed.pop(name, ())]
        scopes = [(namespace, loaded)] + [
            (vars(sys.modules[name]), attributes) for name in imported & sys.modules.keys()
        ]
        entered, added = set(), False
        while scopes:
            scope, names = scopes.pop()
            for name in names & scope.keys():
                added |= self._follow_global(scope, name)
                if isinstance(module := scope[name], types.ModuleType) and id(module) not in entered:
                    entered.add(id(module))
                    scopes.append((vars(module), attributes))
        if not {"environ", "getenv"}.isdisjoint(loaded | attributes):
            self._push([os.environ], SHARED, "os.environ")
        return added

    def _follow_global(self, scope: dict[str, Any], name: str) -> bool:
        module = scope.get("__name__")
        snapshot = self._snapshot(scope, str(module), names=set())
        self.owners[id(scope)] = SHARED
        if snapshot.names is None or name in snapshot.names or name.startswith((GRAPH_PREFIX, "__builtins")):
            return False
        snapshot.include(name)
        if not is_library(module) and name not in snapshot.varying and type(scope[name]) not in SCALARS:
            self._pending.append((scope[name], SHARED, f"{module}.{name}"))
        return True

    def _fill_sections(self) -> None:
        self.sections[:] = [Section() for _ in self.sections]
        for ident, snapshot in self._snapshots.items():
            section = self.sections[self.owners[ident]]
            section.snapshots.append(snapshot)
            section.places += [(snapshot, key) for key in snapshot.varying]
        for instance in self._instances:
            self.sections[self.owners[id(instance[0])]].instances.append(instance)
        for address in self._addresses:
            self.sections[self.owners[id(address[0])]].addresses.append(address)
        # Reading every address would take a tenth of a step. One for each layer shows that it was moved or cast.
        addresses = [address for section in self.sections for address in section.addresses[:1]]
        self.whole = Section(list(self._snapshots.values()), self._instances.copy(), addresses)

    def holds_still(self, value: object, owner: int) -> bool:
        """Whether a call of the layer `owner` may take this object, and all that it holds, as constant."""
        if self.owners.get(id(value)) not in (owner, SHARED):
            return False
        snapshot = self._snapshots.get(id(value))
        return snapshot is None or WHOLE not in snapshot.varying


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len(value) <= _SHORT and all(map(_is_data, value))
    return value is MISSING or not (callable(value) or isinstance(value, nn.Parameter | types.ModuleType))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals, the attributes and the imports. Any short string may be the name of an attribute."""
    loaded: set[str] = set()
    attributes: set[str] = set()
    imported: set[str] = set()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if isinstance(name, types.CodeType):
            for names, inner in zip((loaded, attributes, imported), _names_in(name), strict=True):
                names |= inner
        elif isinstance(name, str) and "FAST" not in operation and "DEREF" not in operation:
            (loaded if "GLOBAL" in operation else imported if operation == "IMPORT_NAME" else attributes).add(name)
    return loaded, attributes, imported
