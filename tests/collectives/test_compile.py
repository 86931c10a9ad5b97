"""Compile mode: Dynamo traces the Communicator, with no graph break and no recompilation."""

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from tests.ranks import run_on_ranks

MODES = ("off", "safe", "auto")
LAYERS = 3
WIDTH = 4


def data(rank, rows=4, seed=0):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(10 * seed + rank))


class Compiler:
    """Notes the collectives of each graph that Dynamo makes, and runs the graph as it is."""

    def __init__(self):
        torch._dynamo.reset()
        self.graphs, self.names = [], []

    def __call__(self, region, dynamic=False):
        return torch.compile(region, backend=self._backend, fullgraph=True, dynamic=dynamic)

    def _backend(self, graph, example_inputs):
        names = [str(node.target) for node in graph.graph.nodes]
        self.names = [name for name, node in zip(names, graph.graph.nodes, strict=True) if "call" in node.op]
        self.graphs.append(sum("c10d_functional" in name and "wait" not in name for name in names))
        return graph.forward


class Layer(torch.nn.Module):
    def __init__(self, comm, index):
        super().__init__()
        self.comm = comm
        self.weight = torch.nn.Parameter(data(comm.rank, seed=index + 1), requires_grad=False)

    def forward(self, x):
        with hpu_tp.step():
            return self.comm.all_reduce((x @ self.weight).view(-1)).view(x.shape).tanh()


def every_collective(comm, x):
    return [
        comm.all_reduce(x),
        comm.all_reduce_((x + 0).T),
        comm.all_reduce(x.half()),
        comm.all_reduce((x * 100).long()),
        comm.all_reduce((x * 100).short()),
        comm.all_gather(x, 0),
        comm.all_gather(x, -1),
        comm.reduce_scatter(x, 1),
        comm.all_to_all(x),
        comm.broadcast(x + 0, src=1),
        x,
    ]


def mixed(rank):
    return [data(rank), data(rank, 2).bfloat16(), data(rank, 3).T, data(rank, 0), data(rank)[0, 0]]


def traced(function):
    """The ops of its graph, and those of its guards that run Python and that an empty function lacks."""
    compiler = Compiler()
    compiler(function)(data(0))
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    guards = [line for line in str(entry.guard_manager).splitlines() if "saved_tensors_hooks" not in line]
    ops = [name for name in compiler.names if name != "contiguous" and "getattr" not in name]
    return ops, [line for line in guards if "LAMBDA_GUARD" in line or "ConfigModule" in line]


def compile_in(mode):
    # Dynamo cannot trace the emulator's tensors, so these are on the CPU, with the bridge loaded in eager mode.
    comm = hpu_tp.Communicator(dist.new_group(backend="gloo"), hpu_tp.Settings(mode=mode))
    inputs = [data(0, seed=seed) for seed in (4, 5)]
    results = {}

    compiler = Compiler()
    compiled = compiler(every_collective)
    results["collectives"] = [compiled(comm, data(comm.rank, seed=seed)) for seed in (0, 1)], compiler.graphs

    compiler = Compiler()
    results["many"] = compiler(comm.all_reduce_many)(operands := mixed(comm.rank)), operands, compiler.graphs

    compiler = Compiler()
    compiler(lambda x: comm.all_gather(x, 0))(data(comm.rank))
    results["gather"] = compiler.names

    results["sums"] = [
        traced(lambda x: comm.all_reduce_donated(x)),
        traced(lambda x: dist.all_reduce(x, group=comm.group) or x),
    ]

    compiler = Compiler()
    model = hpu_tp.optimize(torch.nn.Sequential(*(compiler(Layer(comm, index)) for index in range(LAYERS))))
    results["regional"] = [model(x) for x in inputs], compiler.graphs

    compiler = Compiler()
    model = compiler(hpu_tp.optimize(torch.nn.Sequential(*(Layer(comm, index) for index in range(LAYERS)))))
    results["whole"] = [model(x) for x in inputs], compiler.graphs

    compiler = Compiler()
    compiled = compiler(lambda x: comm.all_gather(comm.all_reduce(x * 2), -1), dynamic=True)
    results["dynamic"] = [compiled(data(comm.rank, rows)) for rows in (3, 7, 500_000)][:2], compiler.graphs
    return results


def compile_in_every_mode():
    return {mode: compile_in(mode) for mode in MODES}


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(compile_in_every_mode, 2, env={"PT_HPU_LAZY_MODE": "0"}, timeout=280)


@pytest.mark.parametrize("mode", MODES)
def test_every_collective_is_traced_into_one_graph(ranks, mode):
    for rank, results in enumerate(ranks):
        steps, graphs = results[mode]["collectives"]
        assert graphs == [10]
        for seed, outputs in enumerate(steps):
            a, b = data(0, seed=seed), data(1, seed=seed)
            expected = [
                a + b,
                (a + b).T,
                a.half() + b.half(),
                (a * 100).long() + (b * 100).long(),
                (a * 100).short() + (b * 100).short(),
                torch.cat([a, b], 0),
                torch.cat([a, b], -1),
                (a + b).chunk(2, 1)[rank],
                torch.cat([a.chunk(2)[rank], b.chunk(2)[rank]]),
                b,
                [a, b][rank],
            ]
            torch.testing.assert_close(outputs, expected)


@pytest.mark.parametrize(("mode", "collectives"), [("off", 4), ("safe", 2), ("auto", 2)])
def test_independent_sums_are_packed_by_dtype(ranks, mode, collectives):
    for rank, results in enumerate(ranks):
        sums, operands, graphs = results[mode]["many"]
        assert graphs == [collectives]
        torch.testing.assert_close(sums, list(map(torch.add, mixed(0), mixed(1))), rtol=0, atol=0)
        torch.testing.assert_close(operands, mixed(rank), rtol=0, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_a_sum_has_the_graph_of_torchs_own_and_no_guard_that_runs_python(ranks, mode):
    (ops, slow_guards), (torchs_ops, torchs_slow_guards) = ranks[0][mode]["sums"]
    assert ops == torchs_ops
    assert (slow_guards, bool(torchs_slow_guards)) == ([], True)


@pytest.mark.parametrize("mode", MODES)
def test_a_gather_needs_no_buffer_copy_or_view(ranks, mode):
    names = [
        name.rpartition(".")[2] for name in ranks[0][mode]["gather"] if name != "contiguous" and "getattr" not in name
    ]
    assert names == ["all_gather_into_tensor", "wait_tensor"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("style", "expected_graphs"), [("regional", [1]), ("whole", [LAYERS])])
def test_all_layers_and_steps_share_one_graph(ranks, mode, style, expected_graphs):
    expected = [data(0, seed=seed) for seed in (4, 5)]
    for layer in range(LAYERS):
        expected = [(x @ (data(0, seed=layer + 1) + data(1, seed=layer + 1))).tanh() for x in expected]
    for results in ranks:
        outputs, graphs = results[mode][style]
        assert graphs == expected_graphs
        torch.testing.assert_close(outputs, expected)


@pytest.mark.parametrize("mode", MODES)
def test_dynamic_shapes_do_not_recompile(ranks, mode):
    for results in ranks:
        outputs, graphs = results[mode]["dynamic"]
        assert graphs == [2]
        torch.testing.assert_close(outputs, [(2 * (data(0, rows) + data(1, rows))).repeat(1, 2) for rows in (3, 7)])
