"""What a program must compute: eager PyTorch on the CPU, with both ranks in step and each collective done by hand."""

import functools

import torch

from tests.fuzz.programs import CALLS, NAMES, SHAPE


@functools.cache
def inputs(rank):
    generator = torch.Generator().manual_seed(rank)
    values = {name: torch.randint(-4, 5, SHAPE, generator=generator).float() for name in NAMES}
    weight = torch.tensor([[1.0, -1.0], [rank, 1.0]])
    return {**values, "weight": weight, "kernel": weight.T.reshape(2, 2, 1, 1), "mask": values["a"] > 1}


@functools.cache
def _compiled(text):
    return compile(text, "<statement>", "exec")


def comparable(x):
    """An overflow in fp16 may rightly give NaN, which equals nothing."""
    return [value if value == value else None for value in x.flatten().tolist()]


def run_eagerly(program):
    """Each rank's final variables, and the (step, collective) pairs whose target has an alias.

    An HPU graph may be holding any tensor, so with one every target counts as having an alias.
    """
    shared = {"torch": torch, "F": torch.nn.functional, "SHAPE": SHAPE, "device": "cpu"}
    ranks = [{**shared, **{name: value.clone() for name, value in inputs(rank).items()}} for rank in range(2)]
    aliased, statements, body = set(), program.statements, program.body()

    def execute(text):
        for variables in ranks:
            exec(_compiled(text), variables)

    def run(index):
        kind, text, source, target, name, only_in_step, functional = statements[index]
        if kind in CALLS:
            results = _collective(kind, [variables[source].clone() for variables in ranks])
            if not functional and (body or _has_alias(ranks[0], target)):
                aliased.add((step, index))
            for variables, result in zip(ranks, results, strict=True):
                if functional:
                    variables[name or target] = result.clone()
                else:
                    variables[target].copy_(result)
        elif kind == "wait" and functional:
            execute(f"{target} = {name}")
        elif kind == "call":
            parameters = statements[0].source
            execute(f"outer = {parameters}; {parameters} = {source}")
            for inner in body:
                run(inner)
            execute(f"out = {statements[body.stop].source}; {parameters} = outer; {text}")
        elif kind == "code" and only_in_step in (None, step):
            execute(text)

    for step in range(program.steps):  # noqa: B007
        for index in range(body.stop, len(statements)):
            run(index)
    return [[comparable(variables[name]) for name in NAMES] for variables in ranks], aliased


def _has_alias(variables, name):
    address = variables[name].untyped_storage().data_ptr()
    return any(other != name and variables[other].untyped_storage().data_ptr() == address for other in NAMES)


def _collective(kind, sources):
    first, second = sources
    if kind == "all_reduce":
        return [first + second] * 2
    if kind == "all_gather":
        return [torch.cat(sources)] * 2
    if kind == "reduce_scatter":
        return (first + second).chunk(2)
    if kind == "all_to_all":
        return [torch.cat([source.chunk(2)[rank] for source in sources]) for rank in range(2)]
    return [second] * 2
