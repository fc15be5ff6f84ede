"""The only module that uses torch's private names, so an upgrade has one place to mend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node, _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

T = TypeVar("T", bound=Tensor)

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

without_subclasses = torch._C.DisableTorchFunctionSubclass
without_overrides = torch._C.DisableTorchFunction


def make_wrapper(cls: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> T:
    """A tensor of `cls` that has a shape and no data."""
    wrapper: T = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
    return wrapper


def mark_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for a tensor subclass."""
    tensor._is_param = True  # type: ignore[attr-defined]


def next_sequence_number() -> int:
    """The number that autograd will give the next node made on this thread."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence_number(node: Node) -> int:
    """Autograd runs the ready node with the highest number first."""
    return int(node._sequence_nr())


def in_backward() -> bool:
    """Whether this code runs inside a backward pass, as recomputation does."""
    return torch._C._current_graph_task_id() != -1


def run_backward(
    roots: Sequence[Tensor],
    gradients: Sequence[Tensor],
    retain_graph: bool = False,
    inputs: Sequence[Tensor] = (),
) -> None:
    """`torch.autograd.backward`, except that function modes stay on for recomputation."""
    _engine_run_backward(
        tuple(roots),
        tuple(gradients),
        retain_graph,
        False,
        tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def function_modes() -> list[TorchFunctionMode]:
    """This thread's function modes, innermost last."""
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    """Replace this thread's function modes, for modes that outlive a `with` block."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextmanager
def without_modes() -> Iterator[None]:
    """Hide the calls inside from every function mode; tensor subclasses still see them."""
    modes = function_modes()
    set_function_modes([])
    try:
        yield
    finally:
        set_function_modes(modes)


def foreach(name: str) -> Any:
    """The multi-tensor form of an operation, such as `mul_` or `norm`."""
    return getattr(torch, f"_foreach_{name}")
