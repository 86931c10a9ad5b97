"""Seeded random programs over the Communicator's whole interface, held to plain torch on all ranks' tensors at once.

A program calls a random step several times, among operations of its own. Both keep, read and change operands and
results. For a longer search: python -m tests.collectives.test_random_programs PROGRAMS_FOR_EACH_VARIANT
"""

import contextlib
import itertools
import random
import sys
from typing import NamedTuple

import pytest
import torch

import hpu_tp
from hpu_tp import bridge
from tests.collectives.scheduling.support import MODES, assert_same, communicator, device
from tests.collectives.test_communicator import STACKS
from tests.ranks import run_on_ranks

RANKS = range(2)  # The sum of two values has the same bits in either order.
DTYPES = [torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.int64, torch.int16, torch.uint8]
SHAPES = [(2, 2), (4, 2), (2, 6), (3, 1)]
LARGEST_INPUT = 3


def convolved(x):
    weight = torch.ones(2, 1, 1, 1).to(x.device)
    return torch.nn.functional.conv2d(x.float()[None, None], weight)[0, 1]


COMPUTED = {
    "plus": lambda x: x + 1,
    "square of a row": lambda x: x[:1].clamp(max=3) * x[:1].clamp(max=3),
    "reshaped": lambda x: (x * 2).reshape(x.shape[::-1]),
    "convolved": convolved,
}
VIEWS = {"transposed": lambda x: x.t(), "upper half": lambda x: x[: (len(x) + 1) // 2], "column": lambda x: x[:, :1]}
WRITES = {"add_": lambda x: x.add_(1), "fill_": lambda x: x.fill_(2)}


def total(shards, rank, number):
    return shards[0] + shards[1]


def concatenation(shards, rank, number):
    return torch.cat(shards, number)


def exchanged(shards, rank, number):
    return torch.cat([x.chunk(2)[rank] for x in shards])


def of_source(shards, rank, number):
    return shards[number].clone()


# method: what a rank gets for one operand. The number, 0 or 1, is the dim or the source.
COLLECTIVES = {
    "all_reduce": total,
    "all_reduce_": total,
    "all_reduce_donated": total,
    "all_reduce_many": total,
    "all_gather": concatenation,
    "all_gather_many": concatenation,
    "gathered": concatenation,
    "reduce_scatter": lambda shards, rank, number: total(shards, rank, number).chunk(2, number)[rank],
    "all_to_all": exchanged,
    "all_to_all_then_all_gather": lambda shards, rank, number: torch.cat(
        [exchanged(shards, each, 0) for each in RANKS], number
    ),
    "broadcast": of_source,
    "broadcast_dict": of_source,
}
IN_PLACE = ("all_reduce_", "broadcast")
SEVERAL = ("all_reduce_many", "all_gather_many", "gathered", "broadcast_dict")


class Line(NamedTuple):
    """Its operands are places in the list of tensors, to which its results are added."""

    action: str
    operands: tuple[int, ...] = ()
    number: int = 0
    narrowed: bool = False


def inputs(layout, rank, seed):
    """With no seed, the largest that they can be."""
    if seed is None:
        return [torch.full(shape, LARGEST_INPUT, dtype=dtype) for shape, dtype in layout]
    generator = torch.Generator().manual_seed(2 * seed + rank)
    return [torch.randint(0, LARGEST_INPUT + 1, shape, generator=generator).to(dtype) for shape, dtype in layout]


def run_plainly(line, pools):
    """`pools` has each rank's tensors."""
    if line.action in COLLECTIVES:
        shards = [[pool[place] for pool in pools] for place in line.operands]
        results = [[COLLECTIVES[line.action](each, rank, line.number) for each in shards] for rank in RANKS]
        for pool, own in zip(pools, results, strict=True):
            pool += [pool[line.operands[0]].copy_(own[0])] if line.action in IN_PLACE else own
    elif line.operands:
        for pool in pools:
            pool.append((COMPUTED | VIEWS | WRITES)[line.action](pool[line.operands[0]]))


def run_on_device(line, pool, comm, blocks):
    action, tensors, number = line.action, [pool[place] for place in line.operands], line.number
    if action not in COLLECTIVES:
        if action == "mark_step":
            bridge.mark_step()
        elif action == "leave blocks":
            blocks.close()
        else:
            pool.append((COMPUTED | VIEWS | WRITES)[action](tensors[0]))
        return
    method = getattr(comm.activations if line.narrowed else comm, action)
    arguments = () if action.startswith("all_reduce") or action == "all_to_all" else (number,)
    if action == "broadcast_dict":  # The source gets its own tensors back.
        pool += [x * 1 for x in method(dict(enumerate(tensors)) if comm.rank == number else None, number).values()]
    elif action == "gathered":
        pool += blocks.enter_context(method(tensors, number))
    elif action == "all_to_all_then_all_gather":
        pool.append(method(tensors[0], comm, number, 1 + len(pool) % 3))
    else:
        pool += method(tensors, *arguments) if action in SEVERAL else [method(tensors[0], *arguments)]


class Writer:
    """Writes lines that make sense, by running them on the largest inputs. No value is negative."""

    def __init__(self, chance, layout, is_step):
        self.chance, self.is_step, self.lines = chance, is_step, []
        self.pools = [inputs(layout, rank, None) for rank in RANKS]
        self.owners = list(range(len(layout)))  # Aliases have the same owner.
        # In an HPU graph, a write to an input or a constant differs from plain torch even without a collective.
        self.read_only, self.donated = set(self.owners if is_step else ()), set()

    def usable(self):
        return [place for place, owner in enumerate(self.owners) if owner not in self.donated]

    def write(self, count):
        actions = [*COLLECTIVES, *COLLECTIVES, *COMPUTED, *VIEWS, *WRITES, *WRITES, "mark_step", "leave blocks"]
        actions += ["gathered"] * 6  # It takes two in one step to share a buffer.
        goal = len(self.lines) + count
        while len(self.lines) < goal:
            action = self.chance.choice(actions)
            wanted = (
                0 if action in ("mark_step", "leave blocks") else 1 + (action in SEVERAL) * self.chance.randrange(3)
            )
            among = self.chance.choice([self.usable(), self.usable()[-3:]])
            line = Line(action, tuple(self.chance.choices(among, k=wanted)), self.chance.randrange(2))
            if self.allows(line):
                self.add(line)

    def allows(self, line):
        tensors = [self.pools[0][place] for place in line.operands]
        if line.action in (*WRITES, *IN_PLACE, "all_reduce_donated"):
            return self.owners[line.operands[0]] not in self.read_only
        if line.action == "reduce_scatter":
            return tensors[0].shape[line.number] % 2 == 0
        if line.action.startswith("all_to_all") and len(tensors[0]) % 2:
            return False
        return all(x.numel() <= 48 for x in tensors) and not (self.is_step and line.action == "broadcast_dict")

    def add(self, line):
        if line.action in COLLECTIVES and not line.action.startswith("broadcast"):
            is_exact_in_bf16 = all(self.pools[0][place].max() <= 128 for place in line.operands)
            line = line._replace(narrowed=is_exact_in_bf16 and self.chance.random() < 0.25)
        self.lines.append(line)
        run_plainly(line, self.pools)
        if line.action in (*VIEWS, *WRITES, *IN_PLACE):
            self.owners.append(self.owners[line.operands[0]])
        elif line.action == "all_reduce_donated":
            self.donated.add(self.owners[line.operands[0]])
        self.own_new_tensors()

    def own_new_tensors(self):
        self.owners += range(len(self.owners), len(self.pools[0]))


class Program:
    """The step has two inputs, a weight, and a constant that it uploads itself."""

    def __init__(self, seed):
        chance = random.Random(seed)
        self.layout = [(chance.choice(SHAPES), chance.choice(DTYPES)) for _ in range(4)]
        step, main = Writer(chance, self.layout, True), Writer(chance, self.layout, False)
        step.write(9)
        self.returned = [place for place in step.usable() if step.owners[place] not in step.read_only]
        for call in range(3):
            main.write(3)
            main.lines.append(Line("step", number=call + 2))
            for pool, results in zip(main.pools, step.pools, strict=True):
                pool += [results[place].clone() for place in self.returned]
            main.own_new_tensors()
        main.write(3)
        self.step, self.main, self.kept = step.lines, main.lines, main.usable()

    def expected(self, rank):
        pools = [inputs(self.layout, each, 0) for each in RANKS]
        for line in self.main:
            if line.action == "step":
                inner = [
                    inputs(self.layout, each, line.number)[:2] + inputs(self.layout, each, 1)[2:] for each in RANKS
                ]
                for step_line in self.step:
                    run_plainly(step_line, inner)
                for pool, results in zip(pools, inner, strict=True):
                    pool += [results[place].clone() for place in self.returned]
            else:
                run_plainly(line, pools)
        return pools[rank]


class Step(torch.nn.Module):
    def __init__(self, program, comm):
        super().__init__()
        self.program, self.comm = program, comm
        weight, self.constant = inputs(program.layout, comm.rank, 1)[2:]
        self.weight = weight.to(device())

    def forward(self, first, second):
        pool = [first, second, self.weight, self.constant.to(device(), copy=True)]
        with contextlib.ExitStack() as blocks:
            for line in self.program.step:
                run_on_device(line, pool, self.comm, blocks)
        return [pool[place] for place in self.program.returned]


def check(program, comm, graph_options):
    step = hpu_tp.optimize(Step(program, comm))
    if graph_options is not None:
        bridge.wrap_in_hpu_graph(step, **graph_options)
    pool = [x.to(device()) for x in inputs(program.layout, comm.rank, 0)]
    with contextlib.ExitStack() as blocks:
        for line in program.main:
            if line.action == "step":
                originals = inputs(program.layout, comm.rank, line.number)[:2]
                given = [x.to(device(), copy=True) for x in originals]
                pool += [x * 1 for x in step(*given)]  # The next replay overwrites what a graph returns.
                for pair in zip(given, originals, strict=True):
                    assert_same(*pair, "an input")
            else:
                run_on_device(line, pool, comm, blocks)
    expected = program.expected(comm.rank)
    for place in program.kept:
        assert_same(pool[place], expected[place], f"tensor {place}")


def check_programs(first_seed, count):
    """Returns the actions that ran."""
    has_graphs = bridge.state() is bridge.State.LAZY_COLLECTIVES
    graphs = [None, *[{"disable_tensor_cache": disabled} for disabled in (False, True) if has_graphs]]
    seeds, actions = itertools.count(first_seed), set()
    for mode, graph_options in itertools.product(MODES, graphs):
        comm = communicator(mode, wire="bf16", isolate_bytes=64)
        for seed in itertools.islice(seeds, count):
            program = Program(seed)
            actions |= {line.action for line in program.step + program.main}
            try:
                with torch.inference_mode(seed % 2 == 0):
                    check(program, comm, graph_options)
            except Exception as error:
                raise AssertionError(f"seed {seed}, {mode}, {graph_options}: {vars(program)}") from error
    return actions


@pytest.mark.parametrize("stack", STACKS)
def test_random_programs_give_the_values_of_plain_torch(stack, count=3):
    first_seed, env = 100_000 * list(STACKS).index(stack), STACKS[stack]
    for actions in run_on_ranks(check_programs, 2, first_seed, count, emulate=env is not None, env=env, timeout=600):
        assert actions >= set(COLLECTIVES)


def test_the_programs_know_every_method():
    members = {name: getattr(hpu_tp.Communicator, name) for name in dir(hpu_tp.Communicator) if name[0] != "_"}
    assert {name for name, member in members.items() if callable(member)} == set(COLLECTIVES)


if __name__ == "__main__":
    from tests.collectives import test_random_programs as importable

    for name in STACKS:
        importable.test_random_programs_give_the_values_of_plain_torch(name, int(sys.argv[1]))
        print(name, "passed")
