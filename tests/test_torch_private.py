"""Each private name of torch still does what we use it for, and only one module uses any."""

import ast
import ctypes
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paramreg
from paramreg import torch_private as private

SOURCES = {
    path: ast.parse(path.read_text(encoding="utf-8"))
    for path in Path(paramreg.__file__).parent.rglob("*.py")
}
NAMED_TUPLE_METHODS = {"_replace", "_make", "_asdict", "_fields"}
NOT_TORCH = {"self", "cls", "super()", "tl.standard"}
OF_TRANSFORMERS = {"_clip_grad_norm", "_get_grad_norm", "_load_optimizer_and_scheduler"}
OF_TRANSFORMERS |= {"_no_split_modules", "_is_overflow", "_optimizers"}  # two are Accelerate's


def is_private(name):
    return bool(re.fullmatch(r"_(?!_)\w+", name))


def private_names_used(tree):
    """Yield each private name that is imported from torch, or looked up on another object."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in NOT_TORCH:
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".").split(".")
                yield from filter(is_private, parts if parts[0] == "torch" else ())
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|has|set)attr", ast.unparse(node.func)
        ):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name) and ast.unparse(node.args[0]) != "self":
                yield name


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
                yield node.attr


def test_no_other_module_uses_a_private_name_of_torch():
    others = {path: tree for path, tree in SOURCES.items() if path.name != "torch_private.py"}
    ours = {name for tree in others.values() for name in names_defined(tree)}
    torchs = set(private_names_used(SOURCES[Path(private.__file__)]))
    allowed = ours - torchs | NAMED_TUPLE_METHODS | OF_TRANSFORMERS
    found = {str(path): set(private_names_used(tree)) - allowed for path, tree in others.items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "code", ["torch._C.f()", "from torch.utils._pytree import f", "getattr(x, '_C')", "x._version"]
)
def test_the_search_finds_each_kind_of_use(code):
    assert list(private_names_used(ast.parse(code)))


def test_nothing_private_is_looked_up_at_import():
    for node in SOURCES[Path(private.__file__)].body:
        assert isinstance(node, ast.FunctionDef) or not list(private_names_used(node))


def test_every_function_is_called_by_a_test_here():
    functions = inspect.getmembers(private, inspect.isfunction)
    own = {name for name, function in functions if function.__module__ == private.__name__}
    assert own - set(re.findall(r"\bprivate\.(\w+)", Path(__file__).read_text())) == set()


def test_modules():
    norm, conv = nn.BatchNorm1d(2), nn.ConvTranspose1d(1, 1, 1)
    norm.register_buffer("cache", None, persistent=False)
    norm.register_forward_pre_hook(print)
    norm.child = conv
    assert list(private.parameter_dict(norm)) == ["weight", "bias"]
    assert private.buffer_dict(norm)["running_mean"] is norm.running_mean
    assert private.child_dict(norm) == {"child": conv}
    assert set(private.non_persistent_buffers(norm)) == {"cache"}
    assert list(private.forward_pre_hooks(norm).values()) == [print]
    assert [private.is_batch_or_instance_norm(each) for each in (norm, conv)] == [True, False]
    assert [private.is_convolution(each) for each in (norm, conv)] == [False, True]
    private.map_tensors(norm, torch.Tensor.double)
    assert norm.running_mean.dtype == conv.weight.dtype == torch.float64
    private.set_parameter_dict(norm, {"weight": conv.bias})
    assert norm.weight is conv.bias


def test_optimizers():
    optimizer = torch.optim.SGD([torch.ones(1)])
    before = {name for name in vars(optimizer) if not private.is_optimizer_hook_table(name)}
    assert not [name for name in before if "hook" in name]
    for kind in "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post":
        getattr(optimizer, f"register_{kind}_hook")(print)
        assert private.optimizer_hooks(optimizer, kind) == [print]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    private.tell_schedulers_of_step(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_tensors():
    class Subclass(torch.Tensor):
        pass

    tensor = torch.ones(2)
    version, count = private.version_of(tensor), private.storage_use_count(tensor)
    private.divide_each([tensor], [4.0])
    assert tensor.tolist() == [0.25, 0.25] and private.version_of(tensor) > version
    alias = private.as_subclass(Subclass, tensor, True)
    assert type(alias) is Subclass and alias.is_leaf and alias.requires_grad
    assert private.storage_id(alias) == private.storage_id(tensor) != private.storage_id(-tensor)
    assert private.storage_use_count(tensor) > count
    assert isinstance(private.pass_as_parameter(alias), nn.Parameter)
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in private.coo_parts(sparse)] == [[[1, 1]], [2, 3]]
    assert private.pytree().tree_leaves({"a": (1, [2])}) == [1, 2]
    assert ctypes.CDLL(private.extension_path()).PyInit__C


def test_autograd():
    used, unused, seen = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
    nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in (used, unused)]
    loss = nn.functional.mse_loss(used, unused)
    assert private.saved_argument(loss.grad_fn, "reduction") == 1
    assert private.saved_argument(used.mean().grad_fn, "self_sym_numel") == 2
    loss.register_hook(lambda _: seen.append(private.backward_pass_id() != -1))
    loss.register_hook(lambda _: seen.extend(map(private.will_backward_run, nodes)))
    loss.backward(inputs=[used])
    assert seen == [True, True, False] and private.backward_pass_id() == -1
    used.register_post_accumulate_grad_hook(print)
    assert list(private.post_accumulate_grad_hooks(used).values()) == [print]


def test_dispatch():
    seen, aten = [], torch.ops.aten

    class Mode(private.dispatch_mode_class()):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket)
            return func(*args, **(kwargs or {}))

    class Subclass(torch.Tensor):
        pass

    table, indices = torch.ones(2, 2), torch.zeros(1, 1, dtype=torch.int64)
    with Mode():
        with private.without_dispatch_modes():
            table.neg()
        nn.functional.embedding_bag(indices, table)
    assert aten.neg not in seen and set(seen) & set(private.embedding_bag_operators())
    with private.without_subclass_torch_function():
        assert type(-table.as_subclass(Subclass)) is torch.Tensor
    with torch.device("meta"), private.without_torch_function():
        assert torch.ones(1).is_cpu
    assert private.is_composite(aten.linear.default) and not private.is_composite(aten.mm.default)
    assert private.schema_of(aten.add_.Tensor).is_mutable


def test_compile():
    calls = []

    def constant():
        calls.append(torch.compiler.is_compiling())
        return 2

    def broken(graph, inputs):
        raise ValueError("no compiler")

    is_compiling = private.never_compiled(lambda x: x + torch.compiler.is_compiling())
    assert torch.compile(lambda x: is_compiling(x), backend="eager")(torch.zeros(1)) == 0
    private.assume_constant_result(constant)
    doubled = torch.compile(lambda x: x * constant(), backend="eager", fullgraph=True)
    assert [doubled(torch.ones(1)) for _ in range(2)] == [2, 2] and len(calls) == 1
    with pytest.raises(private.compiler_errors()):
        torch.compile(lambda x: -x, backend=broken)(torch.ones(1))


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    if dist.is_initialized():
        dist.destroy_process_group()


def test_ddp(mesh):
    model, seen = nn.Linear(2, 2), []
    model.bias.requires_grad_(False)
    model.register_forward_pre_hook(lambda *_: seen.append(private.running_ddp()))
    ddp = nn.parallel.DistributedDataParallel(model)
    ddp.register_comm_hook(None, lambda state, bucket: pytest.fail("The hooks were removed."))
    loss = ddp(torch.ones(2)).sum()
    assert seen == [ddp] and private.running_ddp() is None
    assert len(private.ddp_parameters(ddp)) == 2
    assert [param.shape for param in private.ddp_reduced_parameters(ddp)] == [(2, 2)]
    private.remove_ddp_hooks(ddp)
    loss.backward()


def test_fsdp(mesh):
    from torch.distributed import fsdp

    model = fsdp.fully_shard(nn.Linear(2, 2), mesh=mesh)
    shard, plain = model.weight, torch.ones(1)
    assert [type(t) for t in private.local_tensors([shard, plain])] == [torch.Tensor] * 2
    moved = private.with_local_tensor(shard, torch.empty(2, 2, device="meta"))
    assert moved.to_local().is_meta and moved.placements == shard.placements
    assert not private.is_fsdp1_parameter(shard)
    model(torch.ones(1, 2))
    model.weight.grad, model.bias.grad = torch.ones(2, 2), torch.ones(2)
    private.run_fsdp_post_backward(model)
    assert model.weight is shard and shard.grad.to_local().sum() == 4
    assert set(private.mesh_process_groups(mesh).values()) <= {mesh.get_group()}

    with warnings.catch_warnings(action="ignore"):
        flat = fsdp.FullyShardedDataParallel(
            nn.Linear(2, 2), device_id=torch.device("cpu"), use_orig_params=True
        )
    assert all(map(private.is_fsdp1_parameter, flat.parameters()))


def test_aborting(mesh):
    private.abort_process_groups()
    assert not dist.is_initialized()
