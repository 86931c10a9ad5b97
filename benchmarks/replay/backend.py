"""Runs the Python half of Intel's hpu_backend, unedited and from a checkout, on CPU tensors.

These have stand-ins: the C++ operator check (all aten and hpu operators pass), the recipe compiler (a partition runs as
plain FX), the C++ partitioner (Intel's own switch selects torch's), and the device label that the passes read.
"""

import enum
import importlib
import importlib.machinery
import os
import sys
import types
import typing
import warnings
from pathlib import Path
from typing import Any

import sympy
import torch

from benchmarks.replay import operators  # noqa: F401  # Importing it defines them.

ROOT = "habana_frameworks.torch"
BACKEND = f"{ROOT}.dynamo.compile_backend"


class Recipes:
    """In place of the C++ that compiles and launches recipes. One that is not `computing` returns its last result."""

    def __init__(self) -> None:
        self.computing = False
        self.input_counts: list[int] | None = None
        """While it is a list, each launch adds the number of its inputs."""
        self._known: dict[Any, list[Any]] = {}

    def compile(self, graph: torch.fx.GraphModule, **_: Any) -> list[Any]:
        return self._known.setdefault(graph, [graph, None])

    def forget_results(self) -> None:
        for recipe in self._known.values():
            recipe[1] = None

    def launch(self, recipe_id: list[Any], inputs: tuple[Any, ...], outputs: Any) -> Any:
        if self.input_counts is not None:
            self.input_counts.append(len(inputs))
        if self.computing or recipe_id[1] is None:
            recipe_id[1] = recipe_id[0].forward(*inputs)
        return recipe_id[1]


RECIPES = Recipes()


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def stand_in(name: str, path: Path | None = None, **names: Any) -> Any:
    """A module with these names. With a path it is a package whose own __init__.py does not run."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=not name.endswith("_C"))
    if not name.endswith("_C"):  # An import from a package takes longer, and each launch makes one.
        module.__path__ = [str(path)] if path else []
    vars(module).update(names)
    parent, _, last = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], last, module)
    return module


class _Silent:
    """Intel's logger and timer."""

    elapsed = 0.0
    __init__ = __exit__ = debug = info = warn = error = trace = nothing

    def __enter__(self) -> "_Silent":
        return self


def load(checkout: Path) -> None:
    source = checkout / "python_packages/habana_frameworks/torch"
    warnings.filterwarnings("ignore", category=SyntaxWarning)
    warnings.filterwarnings("ignore", "Trying to prepend a node")
    os.environ["PT_HPU_USE_CPP_PARTITIONER"] = "0"
    _stand_in_for_the_device(source)
    _stand_in_for_the_compiler(source)
    _restore_names_of_older_torch()
    _label_tensors_as_hpu()
    passes = importlib.import_module(f"{BACKEND}.passes")
    passes.pass_compile_clusters = _compile_clusters
    passes.pass_graph_print = lambda ctx: False
    # Symbolic sizes are host integers. On a device this pass would wrap each in a copy; newer releases exempt them.
    passes._is_cpu_scalar_copy_required = lambda node, arg: arg.type not in (int, float)
    _keep_inputs_first(passes)
    recipes = importlib.import_module(f"{BACKEND}.recipe_compiler")
    recipes.get_input_symbolic, recipes.dump_fx_graph = lambda module, inputs: ([], False), nothing
    backends = importlib.import_module(f"{BACKEND}.backends")
    backends.import_compilers()
    backends.import_hpu_partition()


def _stand_in_for_the_device(source: Path) -> None:
    stand_in("habana_frameworks")
    stand_in(ROOT, torch=torch, is_torch_fork=False)
    stand_in(f"{ROOT}.core", mark_step=nothing)
    torch.hpu = stand_in(f"{ROOT}.hpu", synchronize=nothing, is_available=lambda: False)
    torch.hpu.mem_get_info = lambda: (96 << 30, 96 << 30)
    stand_in(f"{ROOT}.hpu.metrics", metric_localcontext=None)
    stand_in(f"{ROOT}.distributed")
    stand_in(f"{ROOT}.distributed._hccl_eager_C")
    stand_in(f"{ROOT}.internal")
    off = ("enable_compiled_autograd", "enable_dynamic_output_preallocate", "enable_refine_dynamic_shapes")
    flags = {f"get_pt_hpu_{name}": bool for name in (*off, "optim_dynamic_output_sif", "override_linear_matmul_eager")}
    stand_in(f"{ROOT}.internal.bridge_config", get_pt_hpu_wrap_random_ops_compile=lambda: True, **flags)
    kinds = enum.Enum("synDeviceType", ["synDeviceGaudi", "synDeviceGaudi2", "synDeviceGaudi3"])
    stand_in(f"{ROOT}.utils")
    stand_in(f"{ROOT}.utils.internal", Timer=_Silent, is_lazy=lambda: False)
    stand_in(f"{ROOT}.utils.experimental", synDeviceType=kinds, _get_device_type=lambda: kinds.synDeviceGaudi3)
    stand_in(f"{ROOT}.utils.debug", Logger=_Silent)
    stand_in(f"{ROOT}.utils.debug.dynamo_utils", FxGraphAnalyzer=types.SimpleNamespace(registered_contexts={}))
    stand_in(f"{ROOT}.hpex")
    norms = stand_in(f"{ROOT}.hpex.normalization", source / "hpex/normalization")
    norms.FusedRMSNorm = importlib.import_module(f"{norms.__name__}.FusedRMSNorm").FusedRMSNorm
    kernels = stand_in(f"{ROOT}.hpex.kernels", source / "hpex/kernels", FusedSDPA=None)
    rope = importlib.import_module(f"{kernels.__name__}.RotaryPosEmbeddingHelper")
    kernels.RotaryPosEmbeddingMode = rope.RotaryPosEmbeddingMode
    kernels.apply_rotary_pos_emb = rope.apply_rotary_pos_emb


def _stand_in_for_the_compiler(source: Path) -> None:
    def needs_eager(name: str, schema: Any, *args: Any, **kwargs: Any) -> bool:
        return schema.name.partition("::")[0] not in ("aten", "hpu", "prims")

    stand_in(f"{ROOT}.dynamo", source / "dynamo")
    stand_in(f"{ROOT}.dynamo.debug_utils", source / "dynamo/debug_utils")
    stand_in(f"{ROOT}.dynamo.debug_utils.visualization")
    stand_in(f"{ROOT}.dynamo.debug_utils.visualization.graph_dumping", dump_fx_graph=nothing)
    stand_in(BACKEND, source / "dynamo/compile_backend")
    stand_in(f"{BACKEND}._shared_layer_C", check_cpu_fallback_op=needs_eager)
    stand_in(f"{BACKEND}._partition_bind_C", BindedPartitioner=None, PartitionDTO=None)
    compiler = {"graph_compile": RECIPES.compile, "graph_launch": RECIPES.launch, "RangeInfo": nothing}
    outputs = {"EmptyBatchData": _Silent, "batch_empty": lambda batch: []}
    stand_in(f"{BACKEND}._recipe_compiler_C", calculate_hash_code=lambda inputs: 1, **compiler, **outputs)
    stand_in(f"{BACKEND}.freezing_passes", freeze=None)
    # A decode layer has no random operators.
    questions = dict.fromkeys(("is_backward_checkpoint_op", "is_multi_output_op", "is_random_op"), nothing)
    tables = {"HABANA_CHECKPOINT_OPS": {}, "backward_random_op_inputs": None, "random_op_inputs": None}
    stand_in(f"{BACKEND}.random_utils", **questions, **tables)


def _restore_names_of_older_torch() -> None:
    """Release 1.19 was written for torch 2.5."""
    from torch._inductor.codegen import common
    from torch.utils._sympy.printers import ExprPrinter

    stand_in("symengine", sympify=sympy.sympify)
    common.ExprPrinter = ExprPrinter
    for name in ("Tuple", "Optional", "List", "Union"):
        setattr(torch._prims_common, name, getattr(typing, name))
    gone = {  # Named tensors have left torch, and Intel's table of decompositions lists their overloads.
        "index_add": ["dimname"],
        "index_select": ["dimname", "dimname_out"],
        "norm": ["names_ScalarOpt_dim", "names_ScalarOpt_dim_dtype", "names_dtype_out", "names_out"],
    }
    for name, overloads in gone.items():
        for overload in overloads:
            setattr(getattr(torch.ops.aten, name), overload, torch.ops.aten.ormqr.default)


def _label_tensors_as_hpu() -> None:
    """The passes go by this label alone, so CPU tensors can stand in for the device's."""
    helpers = importlib.import_module(f"{BACKEND}._helpers")
    fill = helpers.fill_propagated_tensor_metadata_to_node

    def fill_as_hpu(result: Any, node: torch.fx.Node) -> None:
        if node.meta.get("output_device") is not None:
            node.meta["output_device"] = torch.device("cpu")
        fill(result, node)
        holds_tensors = any(isinstance(x, torch.Tensor) for x in torch.utils._pytree.tree_leaves(result))
        if holds_tensors and node.op not in ("output", "get_attr"):
            node.meta["output_device"] = torch.device("hpu")

    helpers.fill_propagated_tensor_metadata_to_node = fill_as_hpu


def _compile_clusters(ctx: Any) -> bool:
    """Puts Intel's HabanaGraphModule around each partition, without the detour through TorchScript."""
    make_recipe = importlib.import_module(f"{BACKEND}.recipe_compiler").get_callable_recipe
    for node in ctx.graph_module.graph.nodes:
        if node.op == "call_module":
            partition = ctx.graph_module.get_submodule(node.target)
            partition.meta.pop("in_to_out_dups", None)  # Plain FX returns those outputs itself.
            for inner in partition.graph.nodes:  # The passes count on the device's bmm taking any rank.
                if inner.target is torch.ops.aten.bmm.default:
                    inner.target = torch.ops.aten.matmul.default
            partition.recompile()
            recipe = make_recipe(types.SimpleNamespace(graph=partition), partition, ctx.graph_name)
            ctx.graph_module.delete_submodule(node.target)
            ctx.graph_module.add_submodule(node.target, recipe)
    return True


def _keep_inputs_first(passes: Any) -> None:
    """In 1.19 a symbolic size that feeds an all-reduce's view is moved behind its first user."""
    reorder = passes.pass_reorder_allreduce

    def pass_reorder_allreduce(ctx: Any) -> bool:
        graph = ctx.graph_module.graph
        inputs = [node for node in graph.nodes if node.op == "placeholder"]
        changed = reorder(ctx)
        first = next(node for node in graph.nodes if node.op != "placeholder")
        for node in inputs:
            first.prepend(node)
        ctx.graph_module.recompile()
        return changed

    passes.pass_reorder_allreduce = pass_reorder_allreduce
