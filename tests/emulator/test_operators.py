"""Values on the device against eager PyTorch."""

import copy
import importlib
import io
import math
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulator.support import Cases, is_view, mark_step, ready, same, values

cases = Cases()
FP8 = torch.float8_e4m3fn


def assign(x, index, value):
    x[index] = value
    return x


def through_views(x, y, ids):
    row = x[1]
    before = row * 1
    x[:, 2:4].mul_(3)
    x.t()[0].add_(y[:, 0])
    return x, row, before


PROGRAMS = {
    "arithmetic": lambda x, y, ids: (x + y * 2 - 1.5, x / (y.abs() + 1), 2 - x, x**2, ids // 2, ids / 2, 7 % (ids + 1)),
    "scalars that compare equal": lambda x, y, ids: (ids * 1, ids * 1.0, 1 / (x.abs() * 0.0), 1 / (x.abs() * -0.0)),
    "host scalar": lambda x, y, ids: (x * torch.tensor(3.0), torch.tensor(2) + ids),
    "products": lambda x, y, ids: (x @ y.t(), F.linear(x[None], y, y[:, 0]), torch.einsum("ij,kj->ik", x, y)),
    "reductions": lambda x, y, ids: (x.sum(), x.mean(-1, keepdim=True), *x.max(1), x.argmax(-1), x.cumsum(0), x.var()),
    "views": lambda x, y, ids: (x.t(), x[1:, ::2], x.view(2, -1)[1], *x.chunk(2, 1), *x.unbind(), x[0].expand(3, 6)),
    "reshape of a transpose": lambda x, y, ids: (x.t().reshape(-1), x.t().contiguous().view(-1)),
    "bytes": lambda x, y, ids: (x.view(torch.int32), x[1].view(torch.uint8), x.view(torch.uint8).clone().view(x.dtype)),
    "writes through views": through_views,
    "metadata in place": lambda x, y, ids: (x.unsqueeze_(0) + 1, y.t_() + 1, ids.resize_(2)),
    "indexing": lambda x, y, ids: (x[ids], x[:, ids], x[ids, ids], x[[0, 2]], x[ids.cpu()], x.index_select(1, ids)),
    "index_put": lambda x, y, ids: (assign(x, ids, y[:3]), assign(y, (slice(None), 0), 5.0)),
    "index_copy": lambda x, y, ids: (x.index_copy_(0, ids, y[:3]), y.index_add_(0, ids, x[:3])),
    "masks": lambda x, y, ids: (x[x > 0], assign(y, y > 0, 0.0), x.nonzero(), torch.where(x > 0, x, 0.5), ids.unique()),
    "scatter": lambda x, y, ids: (x.gather(1, ids[None]), y.scatter_add_(1, ids[None], x), F.one_hot(ids, 5)),
    "sorting": lambda x, y, ids: (*x.topk(2), *x.sort(0), x.repeat_interleave(2, 0), ids.repeat_interleave(ids)),
    "repeats of a known size": lambda x, y, ids: x[:3].repeat_interleave(ids, 0, output_size=5),
    "joining": lambda x, y, ids: (torch.cat([x, y], 1), torch.stack([x, y]), F.pad(x, (1, 2)), x.repeat(2, 1)),
    "layers": lambda x, y, ids: (
        F.embedding(ids, x),
        F.layer_norm(x, (6,)),
        F.rms_norm(x, (6,)),
        F.silu(x).softmax(-1),
    ),
    "attention": lambda x, y, ids: F.scaled_dot_product_attention(
        x[None, None], y[None, None], y[None, None], is_causal=True
    ),
    "convolution": lambda x, y, ids: F.max_pool2d(F.conv2d(x[None, None], y.view(6, 1, 2, 2)), 2),
    "casts": lambda x, y, ids: (
        x.half() * 2,
        x.bfloat16() + 1,
        x.to(FP8).float(),
        x.int(),
        x.bool(),
        ids.to(torch.uint8),
    ),
    "out": lambda x, y, ids: (torch.add(x, y, out=x.new_empty(0)), torch.mul(x, 2, out=y)),
    "like": lambda x, y, ids: (torch.zeros_like(x.t()), x.new_ones(3), torch.full_like(ids, 3), x.new_tensor([1, 2])),
    "factories": lambda x, y, ids: (
        torch.arange(5, device=x.device),
        torch.full((2,), 1.5, device=x.device),
        torch.eye(3, device=x.device).tril(),
        torch.tensor([[1, 2]], device=x.device),
        torch.tensor(2.5, device=x.device),
    ),
    "empty and 0-dim": lambda x, y, ids: (x[:0] + 1, x[:0].sum(), x[0, 0] * 2, torch.cat([x[:0], y])),
    "foreach": lambda x, y, ids: (*torch._foreach_add([x, y], 1.0), *torch._foreach_norm([x, y])),
}


@cases.each({name: (program,) for name, program in PROGRAMS.items()})
def matches_eager(program):
    def results(device):
        generator = torch.Generator().manual_seed(0)
        inputs = [*torch.randn(2, 4, 6, generator=generator), torch.tensor([3, 0, 2])]
        return program(*(tensor.clone().to(device) for tensor in inputs))

    for got, expected in zip(results("hpu"), results("cpu"), strict=True):
        assert got.device.type == "hpu"
        torch.testing.assert_close(got.cpu(), expected)


@cases.add
def fp8_arithmetic_goes_through_fp32():
    assert same(ready(4, dtype=FP8) + ready(4, dtype=FP8), (2 * values(0, 4)).to(FP8))


@cases.add
def histc_counts_integers():
    assert same(torch.tensor([0, 2, 2], device="hpu").histc(3, 0, 2), torch.tensor([1, 0, 2]))


@cases.add
def the_host_reads_values():
    x = ready(2, 3) + 1
    expected = values(0, 2, 3) + 1
    assert x.tolist() == expected.tolist()
    assert (x[0, 1].item(), int(x.sum()), bool(x.all())) == (expected[0, 1].item(), int(expected.sum()), True)
    assert repr(x) == repr(expected)[:-1] + ", device='hpu:0')"
    assert f"{x.sum():.1f}" == f"{expected.sum():.1f}"
    assert torch.equal(x, x + 0) and not torch.allclose(x, x + 1)
    assert torch.equal(torch.zeros(2, 3).copy_(x), expected)


@cases.add
def host_and_device_never_share_memory():
    host = torch.ones(3)
    x = host.to("hpu")
    host.add_(1)
    x.cpu().add_(5)
    assert x.tolist() == [1, 1, 1]


@cases.add
def an_upload_leaves_pending_readers_their_value():
    x = ready(4)
    y = x + 1
    x.copy_(torch.zeros(4))
    assert same(y, values(0, 4) + 1) and x.tolist() == [0] * 4


@cases.add
def unwritten_memory_is_poison():
    assert all(map(math.isnan, torch.empty(3, device="hpu").tolist()))
    assert min(torch.empty(3, dtype=torch.int64, device="hpu").tolist()) > 2**30


@cases.add
def copies_and_pickles_are_by_value():
    x = ready(2, 3)
    twin, file = copy.deepcopy(x), io.BytesIO()
    torch.save({"x": x}, file)
    x.add_(1)
    file.seek(0)
    loaded = torch.load(file)["x"]
    assert (twin.device.type, loaded.device.type) == ("hpu", "hpu")
    assert same(twin, values(0, 2, 3)) and same(loaded, values(0, 2, 3))


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


@cases.each({"name": ("hpu",), "index": ("hpu:0",), "mapping": ({"cpu": "hpu"},)})
def a_checkpoint_loads_onto_the_device(location):
    whole = values(0, 4, 3)
    state = [whole, whole.t()[1:], whole.bfloat16(), torch.tensor(3), torch.empty(0), nn.Parameter(whole), ready(2)]
    for loaded, expected in zip(torch.load(saved(state), map_location=location), state, strict=True):
        assert (loaded.device.type, type(loaded), is_view(loaded)) == ("hpu", type(expected), False)
        assert same(loaded.detach(), expected.detach().cpu())


@cases.add
def random_numbers_follow_the_seed_and_spare_the_host():
    def draw(stepping):
        torch.manual_seed(3)
        first = torch.randn(50, device="hpu")
        if stepping:
            mark_step()
        return torch.cat([first, torch.empty(50, device="hpu").normal_()]).cpu(), torch.rand(1)

    (plain, host), (stepped, _) = draw(False), draw(True)
    assert torch.equal(plain, stepped) and plain.unique().numel() == 100
    assert host == torch.rand(1, generator=torch.Generator().manual_seed(3))
    assert torch.multinomial(torch.tensor([0.0, 1.0], device="hpu"), 1).item() == 1


@cases.add
def autocast_lowers_products():
    x = ready(2, 3)
    with torch.autocast("hpu"):
        assert (F.linear(x, x).dtype, (x * x).dtype, (x + x).dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
    with torch.autocast("cpu"):
        assert (x @ x.t()).cpu().dtype == torch.float32


@cases.add
def the_bridge_has_its_own_idea_of_views():
    x = ready(2, 3, 4)
    assert not any(map(is_view, [x, x.detach(), x.data, x.contiguous(), F.linear(x, x[0], x[0, :, 0]), x @ x[0].t()]))
    assert all(map(is_view, [x.view(2, 3, 4), x[:], x.view(-1).detach(), x.mT.reshape(-1), torch.ops.aten.alias(x)]))


@cases.add
def a_dispatch_mode_sees_only_the_programs_ops():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    seen, x, w, half = [], ready(2, 3, 4), ready(4, 4), ready(3, dtype=torch.float16)
    with Recorder():
        y = F.linear(x, w) @ w
        torch.distributed.all_reduce(y)
        torch.distributed.all_reduce(half)
        mark_step()
    assert seen == ["aten.linear.default"] + ["aten.matmul.default"] * torch.is_inference_mode_enabled()


@cases.add
def mistakes_fail_at_the_call():
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(3).add_(ready(3))
    with pytest.raises(RuntimeError, match="must match the size"):
        ready(3) + ready(4)
    with pytest.raises(RuntimeError, match="cannot broadcast"):
        ready(3).copy_(ready(4))
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.linalg.inv(torch.zeros(2, 2, device="hpu"))


def load_the_old_format():
    torch.load(saved(torch.ones(2), _use_new_zipfile_serialization=False), map_location="hpu")


# name: (a call, what its error says). docs/emulator.md lists these.
NOT_EMULATED = {
    "function": (lambda: torch.hpu.enable_dynamic_shape(), r"hpu\.enable_dynamic_shape is not emulated"),
    "module": (lambda: importlib.import_module("habana_frameworks.torch.jit"), "No module named .*jit"),
    "custom op": (lambda: torch.ops.hpu.softmax_fa2, "no attribute 'softmax_fa2'"),
    "timing": (lambda: torch.hpu.Event(True).elapsed_time(torch.hpu.Event(True)), "device time .* is not emulated"),
    "lstm": (lambda: nn.LSTM(3, 2).to("hpu")(ready(2, 3)), "Could not run 'aten::_thnn_fused_lstm_cell"),
    "gru": (lambda: nn.GRU(3, 2).to("hpu")(ready(2, 3)), "Could not run 'aten::_thnn_fused_gru_cell"),
    "sparse": (lambda: ready(3).to_sparse(), "to_sparse.* is not emulated"),
    "assertion": (lambda: torch._assert_async(ready(1)), "_assert_async .* is not emulated"),
    "new storage": (lambda: torch.ones(2).untyped_storage().to(device="hpu"), "a raw storage .* is not emulated"),
    "shared storage": (lambda: ready(3).set_(ready(3).untyped_storage()), "set_ with a storage is not emulated"),
    "old checkpoint": (load_the_old_format, "format before zip files is not emulated"),
    "pinned memory": (lambda: torch.ones(2, pin_memory=True), "getPinnedMemoryAllocator"),
    "accelerator": (lambda: torch.accelerator.synchronize(), "accelerator.synchronize is not emulated"),
}


@cases.each(NOT_EMULATED)
def what_is_not_emulated_fails_by_name(call, message):
    with pytest.raises((RuntimeError, AttributeError, ImportError), match=message):
        call()


@cases.add
def a_wide_int64_is_named():
    with pytest.warns(RuntimeWarning, match="PT_ENABLE_INT64_SUPPORT"):
        assert torch.tensor([2**40]).to("hpu").item() == 2**40
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.tensor([2**31 - 1, -(2**31)]).to("hpu")


@cases.add
def the_lazy_bridge_uploads_inputs_that_are_on_the_host():
    assert torch.eq(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 3.0]).to("hpu")).tolist() == [True, False]
    assert torch.allclose(values(0, 3) * 2, ready(3) + values(0, 3))


@cases.add
def an_input_may_overlap_the_target():
    x = ready(3, 2)
    assert same(x.index_copy_(0, torch.tensor([1]), x[:1]), values(0, 3, 2)[[0, 0, 2]])


@cases.add
def complex_results_stay_on_the_host():
    result = torch.complex(ready(3) * 2, ready(3)).mul_(2)
    assert result.is_cpu and torch.equal(result, torch.complex(values(0, 3) * 4, values(0, 3) * 2))


@cases.add
def an_upload_keeps_the_bytes_of_bools():
    floats = torch.randn(4)
    assert same(floats.view(torch.bool).to("hpu").view(torch.float32), floats)


@cases.add
def a_loader_can_pin_its_batches():
    (batch,) = torch.utils.data.DataLoader(list(values(0, 2, 3)), batch_size=2, pin_memory=True)
    assert batch.is_pinned() and not batch.clone().is_pinned()
    assert same(batch.to("hpu", non_blocking=True), values(0, 2, 3))


@cases.add
def a_kernel_that_fails_later_names_its_op_and_line():
    rows, line = ready(3).index_select(0, torch.tensor([7]).to("hpu")), sys._getframe().f_lineno
    with pytest.raises(IndexError, match=rf"aten::index_select, issued at .*test_operators.py:{line}, failed at its"):
        rows.cpu()


@pytest.mark.parametrize("name", cases)
def test_on_ranks(name):
    cases.check(sys.modules[__name__], name)
