"""Random two-rank Gaudi programs, and their source text with any choice of breaks."""

from typing import NamedTuple

NAMES = "abcd"
SHAPE = (2, 2, 2, 2)

# Every variable keeps SHAPE, so any statement may follow any other. {x} is assigned or written; {y} and {z} are read.
FRESH = ["{x} = {y} + {z}", "{x} = {y} * 2", "{x} = {y} @ weight", "{x} = {y}.relu()", "{x} = {y}.half().float()"]
ODD_PRODUCERS = ["{x} = F.conv2d({y}, kernel)", "{x} = {y}.clone()", "{x} = torch.cat([{y}, {z}], 1)[:, 1:3]"]
ALIASES = ["{x} = {y}.transpose(0, 2)", "{x} = {y}.detach()", "{x} = ({y} + 1).flatten().view(SHAPE)", "{x} = {y}[0:2]"]
WRITES = ["{x}.add_(1)", "{x}.masked_fill_(mask, 0)", "{x}.copy_({y} + 0)", "{x}[0] = {y}[1] * 3", "{x}.mul_(2)"]
HOST = ["{x}[0, 0, 0, 0].item()", "({x} + 1).cpu()", "if rank: {x}.sum().item()", "dist.barrier()", "{x}.nonzero()"]
WORK = FRESH * 3 + ODD_PRODUCERS * 2 + ALIASES + WRITES

CALLS = {
    "all_reduce": "dist.all_reduce({source}{options})",
    "all_gather": "dist.all_gather_into_tensor({target}, {source}{options})",
    "reduce_scatter": "dist.reduce_scatter_tensor({target}, {source}{options})",
    "all_to_all": "dist.all_to_all_single({target}, {source}{options})",
    "broadcast": "dist.broadcast({source}, 1{options})",
}
THROUGH_HPU_TP = {
    "all_reduce": "comm.all_reduce({source})",
    "all_gather": "comm.all_gather({source}, 0)",
    "reduce_scatter": "comm.reduce_scatter({source}, 0)",
    "all_to_all": "comm.all_to_all({source})",
    "broadcast": "comm.broadcast({source}, 1)",
}


class Statement(NamedTuple):
    """`kind` is "code", "host", "mark", "wait" or a collective. A collective's `name` is that of its Work."""

    kind: str
    text: str = ""
    source: str = ""
    target: str = ""
    name: str = ""
    only_in_step: int | None = None


class Program(NamedTuple):
    statements: list[Statement]
    steps: int
    inference: bool


def generate(random):
    steps = random.choice([1, 2])
    statements = []
    for number in range(random.randint(1, 3)):
        statements += _filler(random, steps, 2)
        statements += _collective(random, steps, number, nested=random.random() < 0.1)
    return Program(statements + _filler(random, steps, 2), steps, random.random() < 0.5)


def _code(random, steps, choices, x=None, kind="code"):
    names = {"x": x or random.choice(NAMES), "y": random.choice(NAMES), "z": random.choice(NAMES)}
    branch = random.randrange(steps) if steps > 1 and random.random() < 0.3 else None
    return Statement(kind, random.choice(choices).format(**names), only_in_step=branch)


def _filler(random, steps, most):
    statements = []
    for _ in range(random.randint(0, most)):
        draw = random.random()
        if draw < 0.8:
            statements.append(_code(random, steps, WORK))
        else:
            statements.append(Statement("mark") if draw < 0.92 else _code(random, steps, HOST, kind="host"))
    return statements


def _collective(random, steps, number, nested):
    kind = random.choice(["all_reduce"] * 5 + ["all_gather"] * 2 + list(CALLS))
    x, other = random.sample(NAMES, 2)
    own = f"t{number}"
    before = [_code(random, steps, WORK, x) for _ in range(random.choice([0, 1, 1, 1, 2]))]
    if random.random() < 0.2:
        before.append(Statement("code", f"{other} = {x} * 3"))
    source = target = x
    make = use = None
    if kind == "all_gather":
        target, use = own, f"{other} = {own}[1:3] + 0"
        make = f"{own} = torch.{random.choice(['empty', 'empty', 'zeros'])}(4, *SHAPE[1:], device=device)"
    elif kind == "reduce_scatter":
        source, target, make = own, other, f"{own} = torch.cat([{x}, {x} + 1])"
    elif kind == "all_to_all":
        target, make = other, random.choice([f"{other} = torch.empty(SHAPE, device=device)", f"{other} = {other} + 1"])
    elif kind == "all_reduce" and random.random() < 0.15:
        source = target = own
        make, use = f"{own} = {x}.{random.choice(['half', 'bfloat16', 'int'])}()", f"{x} = {own}.float()"
    before += [Statement("code", make)] if make else []
    before += [Statement("mark")] * random.choice([0, *[1] * 8, 2])
    after = [Statement("code", use)] if use and random.random() < 0.9 else []
    if not nested and random.random() < 0.75:
        return [*before, Statement(kind, source=source, target=target), *after]
    call = Statement(kind, source=source, target=target, name=f"w{number}")
    between = _collective(random, steps, number + 10, nested=False) if nested else _filler(random, steps, 2)
    return [*before, call, *between, call._replace(kind="wait"), *after]


def next_collective(program, mark):
    """The last mark of one step may guard the first collective of the next."""
    calls = [index for index, statement in enumerate(program.statements) if statement.kind in CALLS]
    return next((index for index in calls if index > mark), calls[0])


def guarded_by(program, mark):
    """The index of the collective that follows the mark at index `mark` with no work between, or None."""
    for index in range(mark + 1, len(program.statements)):
        statement = program.statements[index]
        if statement.kind in CALLS:
            return index
        is_alias = any(statement.text[4:].endswith(alias[9:]) for alias in (ALIASES[0], ALIASES[1], ALIASES[3]))
        if not is_alias and "torch.empty" not in statement.text:
            return None
    return None


def source_of(program, removed=(), isolated=(), all_through_hpu_tp=False):
    """Statement i is on line i + 1. `removed` holds indices of marks, and `isolated` those of collectives."""
    isolated_works = {program.statements[index].name: index for index in isolated}
    lines = []
    for index, statement in enumerate(program.statements):
        kind, _, source, target, name, only_in_step = statement
        if kind == "mark":
            line = "pass" if index in removed or all_through_hpu_tp else "htcore.mark_step()"
        elif kind == "wait":
            line = "pass" if all_through_hpu_tp else f"{name}.wait(); del {name}"
            if name in isolated_works:
                line += f"; result = deliver(old_{name}, out_{name}, {isolated_works[name]})"
                line += (
                    f"; {target} = result if {target} is old_{name} else {target}; del result, old_{name}, out_{name}"
                )
        elif kind not in CALLS:
            line = statement.text
        elif all_through_hpu_tp or (index in isolated and not name):
            line = f"{target} = deliver({target}, {THROUGH_HPU_TP[kind].format(source=source)}, {index})"
        elif index in isolated:
            call = CALLS[kind].format(source="flat", target=f"out_{name}", options=", async_op=True")
            output = "flat" if source == target else f"flat.new_empty({target}.numel())"
            line = f"flat = isolate({source}); out_{name} = {output}; {name} = {call}; old_{name} = {target}; del flat"
        else:
            call = CALLS[kind].format(source=source, target=target, options=", async_op=True" if name else "")
            line = f"{name} = {call}" if name else call
        if only_in_step is not None:
            line = f"if step == {only_in_step}{' and' + line[2:] if line.startswith('if') else ': ' + line}"
        lines.append(line)
    return "\n".join(lines)
