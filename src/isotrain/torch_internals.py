"""The only module that uses torch's private names, so an upgrade has one place to mend."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node, _engine_run_backward
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

T = TypeVar("T", bound=Tensor)
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


# Tensors and their subclasses.

# As a class's `__torch_function__`, this leaves all handling to `__torch_dispatch__`.
no_torch_function = torch._C._disabled_torch_function_impl


def make_wrapper(cls: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> T:
    """A tensor of `cls` that has a shape and no data."""
    wrapper: T = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
    return wrapper


def wrapper_like(cls: type[T], form: Tensor, device: torch.device) -> T:
    """A tensor of `cls` on `device` that has the shape, strides and dtype of `form`."""
    wrapper: T = Tensor._make_wrapper_subclass(
        cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype, device=device
    )
    return wrapper


def mark_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for a tensor subclass."""
    tensor._is_param = True


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange two tensors' class and data, so that every reference to one now sees the other."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def version(tensor: Tensor) -> int:
    """A number that grows with each in-place change."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    base: Tensor | None = tensor._base
    return base


def has_memory(tensor: Tensor) -> bool:
    """Whether `data_ptr` leads to the tensor's elements."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return is_plain and tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() > 0


def overrides_functions(kind: type[Tensor]) -> bool:
    """Whether a class of tensor sees the functions that are called on it."""
    return kind is not Tensor and kind.__torch_function__ is not no_torch_function


def held_elsewhere(tensors: list[Tensor]) -> list[Tensor]:
    """Those of some distinct tensors that Python code holds, apart from the list and autograd."""
    saved = torch.ones(1, requires_grad=True, device="cpu").clone()
    with torch.enable_grad():
        samples, view = [torch.ones(1, device="cpu"), saved], saved[0]
    del saved
    # While C++ holds a tensor, some versions of torch count that as one more reference.
    usual = [sys.getrefcount(x) for x in samples]
    del view
    return [x for x in tensors if sys.getrefcount(x) > usual[x._use_count() > 1]]  # type: ignore[attr-defined]


# Modes and transforms.

without_subclasses = torch._C.DisableTorchFunctionSubclass
without_overrides = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
without_transforms = torch._C._DisableFuncTorch


def function_modes() -> list[TorchFunctionMode]:
    """This thread's function modes, innermost last."""
    return [*map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))]


def set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    """Replace this thread's function modes, for modes that outlive a `with` block."""
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_default_device_mode(mode: object) -> bool:
    """Whether this is the mode behind `torch.set_default_device` and `with torch.device(...)`."""
    return type(mode).__name__ == "DeviceContext"


class without_modes:
    """Hide the calls inside from every function mode; tensor subclasses still see them."""

    def __enter__(self) -> None:
        self._modes = []
        while torch._C._len_torch_function_stack():
            self._modes.append(torch._C._pop_torch_function_stack())

    def __exit__(self, *_: object) -> None:
        if self._modes or torch._C._len_torch_function_stack():
            set_function_modes(self._modes[::-1])


def in_dispatch_mode() -> bool:
    """Whether something, such as a tracer or a counter, expects to see every ATen operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> Any:
    """Hide the operators inside from every dispatch mode, such as selective recomputation's."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def fake_tensors() -> Any:
    """A mode in which operations work out shapes and dtypes, and compute nothing."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    # The cache belongs to the class, and would keep every shape for the life of the process.
    mode.cache_enabled = False
    return mode


def in_autocast() -> bool:
    """Whether autocast is on for any kind of device."""
    return torch._C._is_any_autocast_enabled()


def in_transform() -> bool:
    """Whether torch.func, forward-mode differentiation or a tracer is at work."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._is_tracing()
    )


def beneath_transforms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Inside `vmap` and its kind, the tensors that the transforms have wrapped in these."""
    if not torch._C._are_functorch_transforms_active():
        return []
    functorch, found = torch._C._functorch, []
    for tensor in tensors:
        while functorch.is_functorch_wrapped_tensor(tensor):
            found.append(tensor := functorch.get_unwrapped(tensor))
    return found


# Autograd.

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python part, which only torch.func and `setup_context` need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def next_sequence_number() -> int:
    """The number that autograd will give the next node made on this thread."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence_number(node: Node) -> int:
    """Autograd runs the ready node with the highest number first."""
    return node._sequence_nr()


def run_backward(
    roots: Sequence[Tensor],
    gradients: Sequence[Tensor],
    retain_graph: bool = False,
    inputs: Sequence[Tensor] = (),
) -> None:
    """`torch.autograd.backward`, except that function modes stay on for recomputation."""
    with backward_on_this_thread():
        _engine_run_backward(
            tuple(roots),
            tuple(gradients),
            retain_graph,
            False,
            tuple(inputs),
            allow_unreachable=True,
            accumulate_grad=True,
        )


def backward_on_this_thread() -> Any:
    """Inside, autograd runs its nodes one at a time, in falling order of their sequence numbers.

    Left alone, it gives a GPU's nodes to another thread, which can overtake the host's. Ranks would
    then reach their collectives in different orders, and free weights that are still needed.
    Called without `with`, it holds from then on.
    """
    return torch.autograd.set_multithreading_enabled(False)


def in_backward() -> bool:
    """Whether this code runs inside a backward pass, as recomputation does."""
    return torch._C._current_graph_task_id() != -1


def in_recomputation() -> bool:
    """Whether, inside a backward pass, one of torch's checkpoints is running its function again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint":
        return True
    return type(running_node()).__name__ == "CheckpointFunctionBackward"


def running_node() -> Node | None:
    """The autograd node whose backward this code runs in, if any."""
    node: Node | None = torch._C._current_autograd_node()
    return node


def keeps_graph() -> bool:
    """Whether the backward pass under way may be run again."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_whole_pass() -> bool:
    """Whether the backward pass under way is for all leaves, unlike `torch.autograd.grad`'s."""
    return bool(torch.autograd._is_checkpoint_valid())


def will_run(node: Node) -> bool:
    """Whether the backward pass under way needs a node that is not a leaf's."""
    return bool(torch._C._will_engine_execute_node(node))


def saves_through_hooks() -> bool:
    """Whether something, such as a checkpoint, takes charge of what autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_gradient_hooks(tensor: Tensor) -> tuple[bool, bool]:
    """Whether hooks wait for the tensor's gradient, and whether for its accumulation."""
    return bool(tensor._backward_hooks), bool(tensor._post_accumulate_grad_hooks)


def accumulation_hooks(tensor: Tensor) -> list[Any]:
    """What is called once the tensor's gradient has been accumulated."""
    return [*(tensor._post_accumulate_grad_hooks or {}).values()]


# Modules, optimizers, loaders and checkpoints.


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters, which accepts any tensor."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers."""
    return module._buffers


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's children, which lists a shared one under each of its names."""
    return module._modules


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether anything waits for the module to be called."""
    forward = module._forward_hooks or module._forward_pre_hooks
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(forward or backward or torch.nn.modules.module._has_any_global_hook())


def hook_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """The live tables of the hooks around a module's forward."""
    return [module._forward_pre_hooks, module._forward_hooks]


def global_hook_tables() -> list[dict[Any, Any]]:
    """The same for the hooks that are on every module."""
    modules = torch.nn.modules.module
    return [modules._global_forward_pre_hooks, modules._global_forward_hooks]


@contextmanager
def step_hooks_outside(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Run an optimizer's step hooks around this block, and not around the steps inside it."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    for pre_hook in [*before.values()]:
        pre_hook(optimizer, (optimizer,), {})
    optimizer._optimizer_step_pre_hooks = type(before)()
    optimizer._optimizer_step_post_hooks = type(after)()
    try:
        yield
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after
    for post_hook in [*after.values()]:
        post_hook(optimizer, (optimizer,), {})


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell an optimizer's schedulers that its `step` has been called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def pinned(batch: Any) -> Any:
    """A batch in pinned memory, as a DataLoader would put it there."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch) if torch.accelerator.is_available() else batch


def dcp_storage_info(file: str, offset: int, length: int) -> object:
    """Where a chunk lies, as the class that DCP's reader unpickles."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


# The compiler.

# Sets what `torch.compile` does with new frames (None: nothing), and returns the old value. Not
# wrapped in a function, since the compiler would undo the change as that function returned.
set_compiler_callback = torch._C._dynamo.eval_frame.set_eval_frame


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or the module itself."""
    inner: torch.nn.Module = module._modules.get("_orig_mod") or module
    return inner


def has_compiled() -> bool:
    """Whether `torch.compile` has been applied to anything in this process."""
    from torch._dynamo import eval_frame

    return any(map(callable, eval_frame.cached_backends.values()))


def never_compile_alone(function: Any) -> None:
    """Let `torch.compile` trace into a function, but not start from it or from what it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def leave_frame_to_eager() -> None:
    """Traced by the compiler, which then runs the whole function that it is tracing eagerly."""
    torch._dynamo.skip_frame()


def traced_backward_without_autocast() -> Any:
    """Inside, a backward pass that torch traces runs as an eager one does, with autocast off."""
    from torch._functorch import config

    return config.patch(backward_pass_autocast="off")


def inductor_options(rewrite: Callable[[torch.fx.Graph], None], source: str) -> dict[str, Any]:
    """For `torch.compile`: rewrite each ATen graph. The file `source` keys the cache."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Rewrite(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            rewrite(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files((source,))

    return {"post_grad_custom_post_pass": Rewrite()}


def trace_as_plain(kind: type[Tensor], backend: Any) -> None:
    """For `backend` only, have the compiler take tensors of `kind` for plain ones of that shape.

    The graph that the backend returns is then called with the tensors as they are.
    """
    from torch._dynamo.variables.builder import VariableBuilder

    wrappers = VariableBuilder._type_dispatch()

    def wrap(builder: Any, value: Tensor) -> Any:
        compiler = builder.tx.output.compiler_fn
        while hasattr(compiler, "_torchdynamo_orig_backend"):
            compiler = compiler._torchdynamo_orig_backend
        del wrappers[kind]
        if getattr(compiler, "compiler_fn", None) is backend:
            value.__class__ = Tensor
        try:
            return builder._wrap(value)
        finally:
            value.__class__, wrappers[kind] = kind, wrap

    wrappers[kind] = wrap


@contextmanager
def forcing_backend(backend: Any) -> Iterator[Any]:
    """Replace the `force_backend` of `torch.compiler.set_stance`, and yield the one before."""
    from torch._dynamo import eval_frame

    stance = eval_frame._stance
    before, stance.backend = stance.backend, backend
    try:
        yield before
    finally:
        stance.backend = before


# ATen's operators.


def foreach(name: str) -> Any:
    """The multi-tensor form of an operation, such as `mul_` or `norm`."""
    return getattr(torch, f"_foreach_{name}")


def changes_arguments(operator: Any) -> bool:
    """Whether an ATen operator writes to any of its arguments."""
    return bool(operator._schema.is_mutable)


def follow_reshaping(operator: Any, args: Any, kwargs: Any, result: Tensor) -> Any:
    """Give a wrapper the shape of `result`, after an operator such as `t_` or `squeeze_`."""
    from torch.utils._python_dispatch import return_and_correct_aliasing

    return return_and_correct_aliasing(operator, args, kwargs, result)


def draws_random_numbers(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call of an ATen operator uses the generator; attention does for dropout only."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def softmax_backward(gradient: Tensor, weights: Tensor) -> Tensor:
    """The gradient of the scores, from their softmax over the last dimension."""
    return torch._softmax_backward_data(gradient, weights, -1, weights.dtype)


def fused_attention(
    operands: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float, efficient: bool
) -> tuple[Tensor, Tensor]:
    """A fused kernel's output for (query, key, value), and the logsumexp of each query's scores.

    The kernel is flash attention, which takes a bias on the CPU only, or else the `efficient` one.
    """
    aten, query = torch.ops.aten, operands[0]
    if efficient:
        kernel = aten._scaled_dot_product_efficient_attention
        output, logsumexp, *_ = kernel(*operands, bias, True, 0.0, causal, scale=scale)
    elif query.is_cpu:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        output, logsumexp = kernel(*operands, 0.0, causal, attn_mask=bias, scale=scale)
    else:
        kernel = aten._scaled_dot_product_flash_attention
        output, logsumexp, *_ = kernel(*operands, 0.0, causal, scale=scale)
    return output, logsumexp[..., : query.size(2)]


def fused_attention_backward(
    operands: Sequence[Tensor],
    bias: Tensor | None,
    causal: bool,
    scale: float,
    efficient: bool,
    gradient: Tensor,
    output: Tensor,
    logsumexp: Tensor,
) -> Any:
    """The gradients of (query, key, value)."""
    aten, (query, key, _) = torch.ops.aten, operands
    if efficient:
        # Unchecked, the kernel takes the layouts of its own forward pass: positions before heads,
        # and a logsumexp that infinities fill up to a multiple of 32.
        output = output.transpose(1, 2).contiguous().transpose(1, 2)
        spare = 0 if torch.version.hip else -query.size(2) % 32
        logsumexp = torch.nn.functional.pad(logsumexp, (0, spare), value=torch.inf).contiguous()
        unused_seed = [torch.empty((), dtype=torch.int64, device="cpu")] * 2
        tensors = gradient, *operands, bias, output, logsumexp, *unused_seed
        kernel = aten._scaled_dot_product_efficient_attention_backward
        return kernel(*tensors, 0.0, [True, True, True, False], causal, scale=scale)[:3]
    tensors = gradient, *operands, output, logsumexp.contiguous()
    if query.is_cpu:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return kernel(*tensors, 0.0, causal, attn_mask=bias, scale=scale)
    lengths = None, None, query.size(2), key.size(2)
    unused_seed = [query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
    kernel = aten._scaled_dot_product_flash_attention_backward
    return kernel(*tensors, *lengths, 0.0, causal, *unused_seed, scale=scale)


# Changes to torch itself.

_TORCHS_APPLY = vars(torch.autograd.Function)["apply"]
# From torch 2.14 it is written in C++, and no longer calls its base class's.
_APPLY_IS_NATIVE = not isinstance(_TORCHS_APPLY, classmethod)
# An `apply` that a script has bound meanwhile outlives the interception.
_handlers: list[Callable[..., Any]] = []


def intercept_custom_functions(handler: Callable[..., Any] | None) -> None:
    """Have `handler(kind, apply, args, kwargs)` run custom autograd functions; None ends that.

    Function modes do not see them, although their backward passes can do anything.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    owner: Any = torch.autograd.Function if _APPLY_IS_NATIVE else base

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        own = _TORCHS_APPLY.__get__(None, kind) if _APPLY_IS_NATIVE else super(base, kind).apply
        return _handlers[0](kind, own, args, kwargs) if _handlers else own(*args, **kwargs)

    _handlers[:] = [] if handler is None else [handler]
    if handler is not None:
        never_compile_alone(apply)
        owner.apply = classmethod(apply)
    elif _APPLY_IS_NATIVE:
        owner.apply = _TORCHS_APPLY
    elif "apply" in vars(base):
        del base.apply


def in_unintercepted_function() -> bool:
    """Whether a user's custom function is running through an `apply` that was bound earlier."""
    if not _APPLY_IS_NATIVE or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "forward" and (ctx := frame.f_locals.get("ctx")) is not None:
            module = getattr(ctx, "_forward_cls", type(ctx)).__module__
            return not module.startswith(("isotrain.", "torch."))
    return True


def report_rank_queries(report: Callable[[], None]) -> Callable[[], None]:
    """Call `report` at each call of `get_rank`, however imported. Returns what undoes that."""
    c10d = torch.distributed.distributed_c10d
    original = c10d._get_default_group

    def default_group() -> Any:
        # A DataLoader asks too, for DataPipes, and does nothing with the answer otherwise.
        is_rank = sys._getframe(1).f_code is c10d.get_rank.__code__
        if is_rank and sys._getframe(2).f_globals is not vars(torch.utils.data.dataloader):
            report()
        return original()

    c10d._get_default_group = default_group
    return lambda: setattr(c10d, "_get_default_group", original)


def _keep_l1_weight() -> None:
    """`F.l1_loss` drops its `weight` when it hands over to a mode or a subclass (2.11 to 2.14).

    The function is mended in place, since a script may have imported it by name already.
    """

    def hand_over(func: Any, operands: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
        return handle_torch_function(func, operands, *args, **{"weight": operands[2], **kwargs})

    code, name = torch.nn.functional.l1_loss.__code__, "_isotrain_hand_over"
    setattr(torch.nn.functional, name, hand_over)
    names = tuple(name if each == "handle_torch_function" else each for each in code.co_names)
    torch.nn.functional.l1_loss.__code__ = code.replace(co_names=names)


_keep_l1_weight()
