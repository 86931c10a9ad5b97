"""Random two-rank Gaudi programs, and their source text with any choice of breaks."""

import re
from typing import NamedTuple

NAMES = "abcd"
SHAPE = (2, 2, 2, 2)
_TEMPORARY = re.compile(r"\b[tw]\d+")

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
FUNCTIONAL = {
    "all_reduce": "ops.all_reduce({source}, 'sum', group)",
    "all_gather": "ops.all_gather_into_tensor({source}, 2, group)",
    "reduce_scatter": "ops.reduce_scatter_tensor({source}, 'sum', 2, group)",
    "all_to_all": "ops.all_to_all_single({source}, halves({source}), halves({source}), group)",
    "broadcast": "ops.broadcast({source}, 1, group)",
}
_GRAPH_LINES = {
    "def": "def body({source}):",
    "globals": "{text}pass",
    "return": "return {source}",
    "wrap": "graph = graph if step else {text}",
    "call": "out = graph({source}); {text}",
}
WRAPPERS = [
    *["wrap(body)"] * 3,
    *["wrap(body, disable_tensor_cache=True)"] * 3,
    "wrap(body, dry_run=True)",
    "by_hand(body)",
]


class Statement(NamedTuple):
    """`kind` is "code", "host", "mark", "wait" or a collective, or else one of `_GRAPH_LINES`.

    An asynchronous collective has the `name` of its Work. A functional one assigns to its target, where others write.
    """

    kind: str
    text: str = ""
    source: str = ""
    target: str = ""
    name: str = ""
    only_in_step: int | None = None
    functional: bool = False


class Program(NamedTuple):
    """`mode` names the context of torch that it runs in. A `careful` one does nothing that a graph could spoil."""

    statements: list[Statement]
    steps: int
    mode: str
    careful: bool = True

    def body(self):
        """The indices of the statements in its graph, whose "def" comes first."""
        return range(1, next((index for index, one in enumerate(self.statements) if one.kind == "return"), 0))


def generate(random):
    """A plain program, and the same with any of no_grad, functional collectives and an HPU graph."""
    plain = program = generate_plain(random)
    if program.mode == "enable_grad" and random.random() < 0.6:
        program = program._replace(mode="no_grad")
    if random.random() < 0.3:
        program = _with_functional_collectives(random, program)
    if random.random() < 0.3:
        program = _with_graph(random, program)
    if program.statements != plain.statements:  # Now a variable may be read before its collective has filled it.
        filled = [one._replace(text=one.text.replace("empty(SHAPE", "zeros(SHAPE")) for one in program.statements]
        program = program._replace(statements=filled)
    return plain, program


def _with_functional_collectives(random, program):
    chosen, statements = {}, []
    for index, statement in enumerate(program.statements):
        if statement.kind in CALLS or statement.kind == "wait":
            is_chosen = chosen.setdefault(statement.name or index, random.random() < 0.7)
            statement = statement._replace(functional=is_chosen)
        statements.append(statement)
    return program._replace(statements=statements)


def _with_graph(random, program):
    """Moves some statements into a graphed function. A careful caller clones all that goes in and out."""
    statements, wrapper = program.statements, random.choice(WRAPPERS)
    spans = [
        (start, end)
        for start in range(len(statements))
        for end in range(start + 1, len(statements) + 1)
        if _temporaries(statements[start:end]).isdisjoint(_temporaries(statements[:start] + statements[end:]))
    ]
    start, end = max(random.choices(spans, k=2), key=lambda span: span[1] - span[0])
    body = statements[start:end]
    if random.random() < 0.85 or wrapper == "by_hand(body)":
        body = [statement._replace(only_in_step=None) for statement in body if statement.kind != "host"]
    body = [statement for statement in body if "nonzero" not in statement.text]  # A dry run cannot size its result.
    slips = 0 if wrapper == "by_hand(body)" else random.choice([0, 0.1, 0.1, 0.3, 0.6])

    def some_names():
        return [name for name in NAMES if random.random() >= slips / 2] or ["a"]

    def cloned(name):
        return name if random.random() < slips else f"{name}.clone()"

    parameters, results = some_names(), some_names()

    def call():
        arguments = [cloned(random.choice(NAMES) if random.random() < slips / 2 else name) for name in parameters]
        kept = [cloned(f"out[{index}]") for index in range(len(results))]
        targets = random.sample(NAMES, len(results)) if random.random() < slips else results
        return Statement("call", f"{_listed(targets)} = {_listed(kept)}; del out", _listed(arguments))

    rest = [*statements[:start], call(), *statements[end:]]
    if random.random() < 0.3:
        rest.insert(random.randint(0, len(rest)), call())
    if not slips and "disable_tensor_cache" in wrapper:  # It would return its first call's argument for ever.
        results = [f"{name}.clone()" for name in results]
    shared = "".join(f"global {name}; " for name in NAMES if name not in parameters)
    head = [
        Statement("def", source=_listed(parameters)),
        Statement("globals", shared),
        *body,
        Statement("return", source=_listed(results)),
    ]
    careful = not slips and all(one.kind != "host" and one.only_in_step is None for one in body)
    return Program([*head, Statement("wrap", wrapper), *rest], random.choice([2, 2, 3]), program.mode, careful)


def _temporaries(statements):
    return {
        name for one in statements for name in _TEMPORARY.findall(f"{one.text} {one.source} {one.target} {one.name}")
    }


def _listed(names):
    return ", ".join(names) + ","


def generate_plain(random):
    steps = random.choice([1, 2])
    statements = []
    for number in range(random.randint(1, 3)):
        statements += _filler(random, steps, 2)
        statements += _collective(random, steps, number, nested=random.random() < 0.1)
    return Program(
        statements + _filler(random, steps, 2), steps, "inference_mode" if random.random() < 0.5 else "enable_grad"
    )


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
    return next((index for index in calls if index > mark), None) or next(
        index for index in calls if index not in program.body()
    )


def guarded_by(program, mark):
    """The index of the collective that follows the mark at index `mark` with no work between, or None."""
    for index in range(mark + 1, len(program.statements)):
        statement = program.statements[index]
        if statement.kind in CALLS:
            return None if statement.functional and statement.source == statement.target else index
        is_alias = any(statement.text[4:].endswith(alias[9:]) for alias in (ALIASES[0], ALIASES[1], ALIASES[3]))
        if not is_alias and "torch.empty" not in statement.text:
            return None
    return None


def source_of(program, removed=(), isolated=(), all_through_hpu_tp=False):
    """Statement i is on line i + 1. `removed` holds indices of marks, and `isolated` those of collectives."""
    isolated_works = {program.statements[index].name: index for index in isolated}
    lines, body = [], program.body()
    indented = range(1, body.stop + 1)
    for index, statement in enumerate(program.statements):
        kind, text, source, target, name, only_in_step, functional = statement
        if kind == "mark":
            line = "pass" if index in removed or all_through_hpu_tp else "htcore.mark_step()"
        elif functional:
            line = _functional(statement, index in isolated or (name and name in isolated_works))
        elif kind == "wait":
            line = "pass" if all_through_hpu_tp else f"{name}.wait(); del {name}"
            if name in isolated_works:
                line += f"; result = deliver(old_{name}, out_{name}, {isolated_works[name]})"
                line += (
                    f"; {target} = result if {target} is old_{name} else {target}; del result, old_{name}, out_{name}"
                )
        elif kind not in CALLS:
            line = _GRAPH_LINES.get(kind, "{text}").format(text=text, source=source)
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
        lines.append("    " * (index in indented) + line)
    return "\n".join(lines)


def _functional(statement, is_isolated):
    kind, _, source, target, name, _, _ = statement
    reshape = ".view(-1, *SHAPE[1:])" if is_isolated else ""
    if kind == "wait":
        return f"{target} = ops.wait_tensor({name}){reshape}; del {name}"
    call = FUNCTIONAL[kind].format(source="flat" if is_isolated else source)
    line = f"{name} = {call}" if name else f"{target} = ops.wait_tensor({call}){reshape}"
    return f"flat = isolate({source}); {line}; del flat" if is_isolated else line
