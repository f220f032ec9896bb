"""Every use of torch's private API, for the things that have no public call.

Each name is looked up when its function is called, and never at import. So if a release of torch
renames one, only the feature that needs it fails. ``tests/test_torch_private.py`` calls every
function here, and checks that no other module uses a private name of torch.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., Any])

# Modules. The public iterators skip None and duplicates, and give no way to watch for changes.


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of a module's own parameters."""
    return module._parameters


def set_parameter_dict(module: nn.Module, parameters: dict[str, Any]) -> None:
    """Replace the dict in which a module looks up its own parameters."""
    module._parameters = parameters


def buffer_dict(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of a module's own buffers."""
    return module._buffers


def child_dict(module: nn.Module) -> dict[str, Any]:
    """Return the live dict of a module's children."""
    return module._modules


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    """Return the names of a module's own buffers that ``state_dict`` leaves out."""
    return getattr(module, "_non_persistent_buffers_set", ())  # TorchScript modules have none


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """Return the live dict of a module's forward pre-hooks."""
    return module._forward_pre_hooks


def map_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Convert every parameter, gradient and buffer in place, in the way that ``to`` does."""
    module._apply(convert)


def is_batch_or_instance_norm(module: nn.Module) -> bool:
    """Return whether this is one of torch's norms that can keep running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_convolution(module: nn.Module) -> bool:
    """Return whether this is one of torch's convolutions, transposed or not."""
    return isinstance(module, nn.modules.conv._ConvNd)


# Optimizers


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """Return an optimizer's own hooks of one kind, such as ``"state_dict_pre"``."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def is_optimizer_hook_table(attribute: str) -> bool:
    """Return whether ``torch.optim.Optimizer`` keeps hooks in the attribute of this name."""
    return attribute.startswith("_optimizer_")


def tell_schedulers_of_step(optimizer: torch.optim.Optimizer) -> None:
    """Keep torch's schedulers from warning that ``optimizer.step()`` has not been called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# Tensors


def version_of(tensor: Tensor) -> int:
    """Return the counter that every in-place operation on the tensor increments."""
    return tensor._version


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values of a sparse COO tensor, without coalescing it."""
    return tensor._indices(), tensor._values()


def divide_each(tensors: list[Tensor], divisors: Sequence[float]) -> None:
    """Divide each tensor by its own number in place, in one launch on a GPU."""
    torch._foreach_div_(tensors, divisors)


def local_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Replace each DTensor with its local shard. It is much faster than ``to_local``."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def with_local_tensor(like: Any, part: Tensor) -> Tensor:
    """Return a DTensor like this one around ``part``, which may be on any device. No autograd."""
    return type(like)(part.detach(), like._spec, requires_grad=False)


def as_subclass(kind: type, data: Tensor, requires_grad: bool) -> Any:
    """Return a new leaf tensor of a ``Tensor`` subclass, which shares the memory of ``data``."""
    return Tensor._make_subclass(kind, data, requires_grad)


def pass_as_parameter(tensor: Tensor) -> Tensor:
    """Make ``isinstance(tensor, nn.Parameter)`` true, as ``Module.get_parameter`` requires."""
    tensor._is_param = True
    return tensor


def storage_id(tensor: Tensor) -> int:
    """Return a number that identifies the tensor's storage, even after it has been resized."""
    return tensor.untyped_storage()._cdata


def storage_use_count(tensor: Tensor) -> int:
    """Return the number of references to the tensor's storage."""
    return torch._C._storage_Use_Count(storage_id(tensor))


def pytree() -> Any:
    """Return torch's module of ``tree_leaves``, ``tree_flatten``, ``tree_map_only`` and so on."""
    return torch.utils._pytree


def extension_path() -> str:
    """Return the path of the shared library that links to libtorch."""
    return str(torch._C.__file__)


# Autograd


def backward_pass_id() -> int:
    """Return the id of the backward pass that this thread is running, or -1 outside of one."""
    return torch._C._current_graph_task_id()


def will_backward_run(node: Any) -> bool:
    """Return whether the running backward pass will execute this node of the graph.

    It raises ``RuntimeError`` for a leaf whose gradient ``torch.autograd.grad`` was asked for.
    """
    return torch._C._will_engine_execute_node(node)


def post_accumulate_grad_hooks(param: Tensor) -> dict[Any, Any]:
    """Return the live dict of these hooks of a parameter, or an empty one."""
    return param._post_accumulate_grad_hooks or {}


def saved_argument(node: Any, name: str, default: Any = None) -> Any:
    """Return an argument that a node of the autograd graph has saved, such as ``"reduction"``."""
    return getattr(node, f"_saved_{name}", default)


# Dispatch


def dispatch_mode_class() -> Any:
    """Return ``TorchDispatchMode``."""
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which no ``TorchDispatchMode`` is active."""
    return torch.utils._python_dispatch._disable_current_modes()


def without_torch_function() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which ``__torch_function__`` is off, for subclasses and modes."""
    return torch._C.DisableTorchFunction()


def without_subclass_torch_function() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which ``__torch_function__`` is off for tensor subclasses only."""
    return torch._C.DisableTorchFunctionSubclass()


def is_composite(operator: Any) -> bool:
    """Return whether an ATen operator is implemented in terms of other operators."""
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def schema_of(operator: Any) -> Any:
    """Return the ``FunctionSchema`` of an ATen operator."""
    return operator._schema


def embedding_bag_operators() -> tuple[Any, ...]:
    """Return the ATen operators that ``F.embedding_bag`` dispatches to."""
    return torch.ops.aten._embedding_bag, torch.ops.aten._embedding_bag_forward_only


# torch.compile


def never_compiled(function: F) -> F:
    """Decorate a function as ``torch.compiler.disable`` does, without importing dynamo.

    That import takes a second, and nothing is being compiled until someone else has made it.
    """
    disabled = None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if disabled is None:
            disabled = torch.compiler.disable(function)
        return disabled(*args, **kwargs)

    return cast(F, call)


def assume_constant_result(function: Any) -> None:
    """Mark a function as ``torch.compiler.assume_constant_result`` does, without its slow import.

    If torch renames the mark, this has no effect, and it cannot fail.
    """
    function._dynamo_marked_constant = True


def compiler_errors() -> tuple[type[Exception], ...]:
    """Return the exceptions by which ``torch.compile`` reports that its backend has failed."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._inductor.exc import InductorError

    return BackendCompilerFailed, InductorError


# torch.distributed


def running_ddp() -> Any:
    """Return the ``DistributedDataParallel`` whose forward pass is running, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def ddp_parameters(ddp: Any) -> Sequence[Tensor]:
    """Return the parameters that a DDP wrapper replicates, frozen ones included."""
    return ddp._module_parameters


def ddp_reduced_parameters(ddp: Any) -> list[Tensor]:
    """Return the parameters whose gradients a DDP wrapper's reducer all-reduces."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets() if hasattr(ddp, "reducer") else []
    return [param for bucket in buckets for param in bucket.parameters()]


def remove_ddp_hooks(ddp: Any) -> None:
    """Take a DDP wrapper's autograd hooks off the model's parameters."""
    ddp._remove_autograd_hooks()


def is_fsdp1_parameter(param: Tensor) -> bool:
    """Return whether ``FullyShardedDataParallel`` has put this parameter into a flat buffer."""
    return getattr(param, "_fsdp_flattened", False)


def run_fsdp_post_backward(module: Any) -> None:
    """Reduce-scatter the gradients of a module that went through ``fully_shard``, and reshard."""
    module._get_fsdp_state()._fsdp_param_group.post_backward()


def mesh_process_groups(mesh: Any) -> dict[str, Any]:
    """Return the live dict through which a device mesh keeps its process groups alive, if any."""
    return getattr(mesh, "_pg_registry", {})


def abort_process_groups() -> None:
    """Abort all process groups without waiting for the other ranks."""
    torch.distributed.distributed_c10d._abort_process_group()
