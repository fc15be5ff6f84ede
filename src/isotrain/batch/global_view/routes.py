"""How each torch function is run in the global view."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.batch import batch_norm
from isotrain.batch.formula import Partial
from isotrain.batch.global_view.draws import GlobalDraws
from isotrain.batch.global_view.gradients import Gradients
from isotrain.batch.global_view.propagation import GlobalPropagator, RowNumbers
from isotrain.batch.mode import Args, Kwargs, Route, Routes, RowMode, without_row_tracking
from isotrain.batch.routes import READS, RECURRENT
from isotrain.batch.rules.functions import by_row, row_arguments
from isotrain.batch.states import Shard, Unknown, set_state, state_of, with_state_of
from isotrain.batch.tracker import RowTracker
from isotrain.errors import IsotrainError
from isotrain.nn.functional import batch_counts
from isotrain.pytree import replaced_in, tensors_in
from isotrain.rng import operations
from isotrain.runtime.lines import user_site
from isotrain.sharding.wrapper import (
    OWN,
    Function,
    Nesting,
    Wrapper,
    arguments_of,
    on_plain_tensors,
    operation_name,
    python_signature,
)
from isotrain.torch_internals import in_backward, in_recomputation

# From the global shape and the call's other arguments.
_SIZES: dict[str, Callable[..., Any]] = {
    "shape": torch.Size,
    "size": lambda shape, dim=None: torch.Size(shape) if dim is None else shape[dim],
    "len": lambda shape: shape[0],
    "numel": math.prod,
    "nelement": math.prod,
}
_ALSO_READS = ("item", "as_bool", "contains", "dlpack")


class Stepping(Protocol):
    """What the global view needs of the training step."""

    def backward(self, loss: Tensor, weight: None, **options: Any) -> Tensor: ...

    def differentiate(self, grad: Function, args: Args, kwargs: Kwargs) -> Any: ...

    def keep_edit(self, changed: Tensor) -> None: ...


class GlobalRoutes(Routes):
    """Where the batch is not sharded, only `backward` has a route."""

    def __init__(self, tracker: RowTracker, step: Stepping) -> None:
        super().__init__()
        self._tracker, self._step = tracker, step
        self.mode = RowMode(self, None if tracker.is_active else ())
        self.propagator = GlobalPropagator(tracker, step.keep_edit)
        self.rows, self.follow = self.propagator.rows, self.propagator.follow
        self.gradients = Gradients(tracker.mesh, self.propagator, self.mode, step.differentiate)
        self._draws = GlobalDraws(tracker, self.mode, self.propagator)

    def is_dormant(self) -> bool:
        """Backward formulas are written for the shards that their forward pass had."""
        return in_backward() and not (self.gradients.in_hook or in_recomputation())

    def route_for(self, func: Function, name: str) -> Route | None:
        if name == "backward":
            return self._run_backward
        if not self._tracker.is_active:
            return self._step.differentiate if func is torch.autograd.grad else None
        by_function: dict[Function, Route] = {
            F.batch_norm: self._batch_norm,
            F.instance_norm: self._instance_norm,
            F.scaled_dot_product_attention: self._draws.attention,
            F.multi_head_attention_forward: self._time_first,
            batch_counts: self._batch_counts,
            torch.autograd.grad: self.gradients.grad,
        }
        by_name: dict[str, Route | None] = {
            **dict.fromkeys((*OWN, "retain_grad", "is_pinned", "record_stream")),
            **dict.fromkeys((*READS, *_ALSO_READS), self._read),
            **dict.fromkeys(_SIZES, self._size),
            **dict.fromkeys(("view_as", "reshape_as", "expand_as"), self._shaped_like),
            **dict.fromkeys(("data_ptr", "untyped_storage", "storage"), self._memory),
            **dict.fromkeys(operations.RANDOM, self._draws.draw),
            **dict.fromkeys(RECURRENT, self._time_first),
            "arange": self._arange,
            "getitem": self._getitem,
            "new_tensor": self._new_tensor,
            "set_data_": self._set_data,
            "grad": self.gradients.attribute,
            "register_hook": self.gradients.register_hook,
        }
        if func in by_function or name in by_name:
            return by_function.get(func) or by_name[name]
        return None if name.startswith("new_") or name == "new" else self.follow

    def _run_backward(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.gradients.in_hook:
            raise IsotrainError(
                f"{user_site()} starts a backward pass inside a gradient's hook, as gradient "
                "caching does, which would count it on every rank. Use the loss without the cache, "
                "and save memory with more ranks or recompute=full."
            )
        if in_backward() or self._tracker.mesh.phase.in_backward_call:
            # Also a reentrant checkpoint's, inside the pass that the Engine runs.
            return self._draws.looking_inside(func)(*args, **kwargs)
        given = python_signature(func).bind(*args, **kwargs).arguments
        outputs = tensors_in([given.pop("self", None), given.pop("tensors", None)])
        start = given.pop("gradient" if "gradient" in given else "grad_tensors", None)
        starts = start if isinstance(start, list | tuple) else [start] * len(outputs)
        with self.mode.alone():
            pairs = zip(outputs, starts, strict=True)
            terms = [x if g is None else (x * g.detach()).sum() for x, g in pairs]
            self._step.backward(sum(terms[1:], terms[0]), None, **given)
        return None

    def custom_function(self, kind: type, apply: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.is_dormant() or not self._tracker.is_active:
            return apply(*args, **kwargs)
        if kind.__name__ == "BackwardHookFunction":
            if self._tracker.divides_batch:
                self._tracker.warn(
                    "module backward hook",
                    f"At {user_site()}, a module's backward hook will see this rank's part of the "
                    "gradient. Call register_hook on the module's output instead.",
                )
            results = apply(*args, **kwargs)
            return tuple(map(with_state_of, args, results))
        call = as_operation(kind, apply, places := row_arguments(kind, args))
        with without_row_tracking():
            if places:
                return self.follow(call, args, kwargs, rule=functools.partial(by_row, places))
            return self.gradients.custom_function(call, args, kwargs)

    # What the loop reads.

    def _size(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        x, state = args[0], state_of(args[0])
        if type(state) is not Shard:
            return func(
                self.propagator.usable(x, state) if type(state) is Unknown else x,
                *args[1:],
                **kwargs,
            )
        name = operation_name(func)
        dim = 0 if name == "len" else args[1] if args[1:] else kwargs.get("dim")
        if dim is not None and dim not in (state.dim, state.dim - x.ndim):
            return func(*args, **kwargs)
        return _SIZES[name](self.rows.shape(x), *args[1:], **kwargs)

    def _read(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        name = operation_name(func)
        x = self.propagator.usable(args[0], state := state_of(args[0]))
        if isinstance(state, Shard | Partial):
            self.rows.require_whole_batch(f"reading a value ({name.removeprefix('as_')})")
            x = self.rows.gather(x, "reading")
        return func(x, *args[1:], **kwargs)

    def _memory(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if type(state_of(args[0])) is Shard and self._tracker.divides_batch:
            raise IsotrainError(
                f"{user_site()} takes the memory of rows that are sharded over the ranks. Pass it "
                "engine.gather(x), or make the call inside a block or a custom autograd function."
            )
        return func(*args, **kwargs)

    # Where tensors come from.

    def _arange(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        result = self.follow(func, args, kwargs)
        from_zero = len(args) == 1 or [x for x in args[::2] if type(x) is int] in ([0], [0, 1])
        if from_zero and not (
            {"start", "end", "step"} & kwargs.keys() or result.is_floating_point()
        ):
            set_state(result, RowNumbers(frozenset({0}), True, stamp=self.rows.stamp(result)))
        return result

    def _getitem(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        x, index = args
        first = index[0] if type(index) is tuple and index else None
        if type(first) is range and first == range(len(first)) and type(state_of(x)) is Shard:
            args = x, (self._arange(torch.arange, (len(first),), {"device": x.device}), *index[1:])
        return self.follow(func, args, kwargs)

    def _shaped_like(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """The second tensor gives only its shape."""
        plain = getattr(Tensor, operation_name(func).removesuffix("_as"))
        shape = self.rows.shape(args[1] if args[1:] else kwargs["other"])
        return self.follow(plain, (args[0], tuple(shape)), {})

    def _new_tensor(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return self.follow(torch.tensor, args[1:], kwargs, lambda *a, **k: func(args[0], *a, **k))

    def _set_data(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        x, value = args
        if type(state_of(x)) is Shard:
            set_state(x, state if type(state := state_of(value)) is Shard else None)
            self.rows.note_write(value)
        elif type(state_of(value)) is Shard:
            value = self.propagator.gathered(value, "data").clone()
        return func(x, value)

    # Layers.

    def _time_first(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """A batch that begins with time was sharded along that, so it is sharded anew."""
        is_recurrent = operation_name(func) in RECURRENT
        if is_recurrent and getattr(args[1], "dtype", None) == torch.int64:
            return self._packed_sequences(func, args, kwargs)
        dim, count = (0 if args[-1] is True else 1, 1) if is_recurrent else (1, 3)
        state = state_of(args[0])
        if (
            type(state) is Shard
            and args[0].ndim == 3
            and state.dim == 1 - dim
            and args[0].size(dim) > 1
        ):
            shard = Shard(self.rows.own_rows(args[0].size(dim)), dim)
            wholes = (
                self.propagator.gathered(x, func.__name__) if type(state_of(x)) is Shard else x
                for x in args[:count]
            )
            args = (*(self.rows.cut(x, shard) for x in wholes), *args[count:])
        return (self._draws.recurrent if is_recurrent else self._draws.composite)(
            func, args, kwargs
        )

    def _packed_sequences(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """A PackedSequence interleaves its sequences by time, so each rank picks out its own."""

        def whole(x: Tensor) -> Tensor:
            return self.propagator.gathered(x, func.__name__) if type(state_of(x)) is Shard else x

        data, sizes, hidden = replaced_in(args[:3], whole)
        batch = self.rows.own_rows(int(sizes[0]))
        own = (sizes - batch.offset).clamp(0, batch.rows)
        starts = (sizes.cumsum(0) - sizes + batch.offset).tolist()
        places = torch.cat(
            [torch.arange(n, device="cpu") + at for at, n in zip(starts, own.tolist(), strict=True)]
        )
        places, shard = places.to(data.device), Shard(batch, 1)
        hidden = replaced_in(hidden, lambda x: x.narrow(1, batch.offset, batch.rows))
        output, *last = self._draws.recurrent(
            func, (data[places], own[own > 0], hidden, *args[3:]), kwargs
        )
        self.propagator.parallel_calls += 1
        for state in last:
            set_state(state, shard)
        joined = output.new_zeros(len(data), output.size(1)).index_copy(
            0, places, output * (not batch.dummy)
        )
        return self.rows.all_reduce(joined, func.__name__), *last

    def _batch_norm(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        given = arguments_of(func, args, kwargs)
        x, mean, var, weight, bias, training, momentum, eps = given.values()
        if not training or type(state_of(x)) is not Shard:
            return self.follow(func, args, kwargs)
        self.rows.require_whole_batch("BatchNorm")

        def run(x: Tensor) -> Any:
            if type(state := state_of(x)) is not Shard or not self._tracker.over_ranks:
                return func(x, mean, var, weight, bias, training, momentum, eps)
            options = momentum, eps, self._tracker.mesh, state.batch.dummy

            def normalize(*tensors: Any) -> Tensor:
                return batch_norm.batch_norm(*tensors, *options)  # type: ignore[call-arg]

            return on_plain_tensors(normalize, x, mean, var, weight, bias)

        return self.follow(func, (x,), {}, run, lambda call: batch_norm.signature(call.x))

    def _instance_norm(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        averages = kwargs.get("running_mean") is not None and kwargs.get("use_input_stats", True)
        return self.follow(func, args, kwargs, rule=(lambda _: None) if averages else None)

    def _batch_counts(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """The counts are the global batch's already."""
        return torch.zeros_like(args[0]), args[0].clone()


def has_stages(args: Args) -> bool:
    return any(isinstance(x, Wrapper) and x.depth == Nesting.STAGED for x in args)


def as_operation(kind: type, apply: Function, places: list[int]) -> Function:
    """A custom autograd function as one operation, which a pipeline runs on one stage."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return apply(*args, **kwargs)

    def operation(*args: Any, **kwargs: Any) -> Any:
        is_staged = has_stages(args) and not kwargs
        return on_plain_tensors(call, *args) if is_staged else call(*args, **kwargs)

    call.__name__ = operation.__name__ = kind.__name__
    # For the stages that infer the shapes of its results.
    vars(call)["custom_function"] = kind, places
    return operation
