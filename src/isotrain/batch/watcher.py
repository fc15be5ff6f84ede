"""The function mode through which the global batch sees a loop's operations.

It changes no value, except to give BatchNorm and random draws their meaning over the global batch.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isotrain.batch import axes, draws, mixing, reductions, statistics
from isotrain.batch.collectives import sum_over_ranks
from isotrain.batch.context import GlobalBatch
from isotrain.batch.formula import Term, attach, formula_of, terms_of
from isotrain.batch.recorder import (
    follow,
    follow_reduction,
    scan,
    site,
    spread_tag,
)
from isotrain.batch.share import WHOLE, Share, set_tag, tag_of
from isotrain.errors import IsotrainError
from isotrain.nn.functional import batch_counts, batch_mean
from isotrain.sharding.wrapper import OWN, Function, Wrapper, operation_name
from isotrain.torch_internals import (
    backward_on_this_thread,
    function_modes,
    in_backward,
    never_compile_alone,
    set_function_modes,
    tree_leaves,
)

Route = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]

_READS = frozenset("item tolist numpy repr format as_bool as_int as_float backward".split())  # noqa: SIM905
_MOVES = frozenset({"to", "cuda", "cpu", "float", "double", "long", "contiguous", "type_as"})
_REMEMBERED_BRANCHES = 256
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
# What compiled code must leave to eager mode.
_LOSSES = {func for func in vars(F).values() if callable(func) and reductions.rule_for(func)}
_SUMS = {getattr(owner, name) for owner in (torch, Tensor) for name in ("sum", "mean", "norm")}
_ALWAYS_EAGER = frozenset({*_LOSSES, F.batch_norm, batch_mean, batch_counts})
_RANDOM = frozenset(
    getattr(owner, name)
    for owner in (torch, Tensor, F)
    for name in draws.RANDOM
    if hasattr(owner, name)
)


def watch(batch: GlobalBatch) -> None:
    """Put this batch's watcher, in place of any earlier Engine's, beneath the thread's modes."""
    modes = function_modes()
    if any(isinstance(mode, Watcher) and mode.batch is batch for mode in modes):
        return
    others = [mode for mode in modes if not isinstance(mode, Watcher)]
    # torch insists that its default-device mode stays at the very bottom.
    below = [mode for mode in others[:1] if type(mode).__name__ == "DeviceContext"]
    set_function_modes([*below, *([Watcher(batch)] * batch.watched), *others[len(below) :]])


class Watcher(TorchFunctionMode):
    takes_kernels_whole = True

    def __init__(self, batch: GlobalBatch) -> None:
        super().__init__()
        self.batch = batch
        self._exact_random = batch.randomness.exact
        self._routes: dict[Function, Route | None] = {}

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if self._needs_eager(func, args, kwargs):
                return self._eagerly(func, args, kwargs)
            return func(*args, **kwargs)
        try:
            route = self._routes[func]
        except KeyError:
            route = self._routes[func] = self._route_for(func)
        return func(*args, **kwargs) if route is None else route(func, args, kwargs)

    def _needs_eager(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Traced by the compiler: a loss stays out of its graphs, where no formula could see it."""
        if func in _ALWAYS_EAGER:
            return True
        if func in _SUMS and len(args) == 1 and kwargs.get("dim") is None:
            return True
        if self._exact_random and (func in _RANDOM or func is F.scaled_dot_product_attention):
            return True
        if getattr(func, "__name__", "__get__") in ("__get__", "size", "dim", "numel"):
            return False
        scalars = [arg for arg in args if isinstance(arg, Tensor) and arg.ndim == 0]
        return any(arg.requires_grad and not isinstance(arg, nn.Parameter) for arg in scalars)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _eagerly(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Tags do not pass through a compiled graph, so what comes out of one is taken as rows.
        source = next((arg for arg in args if isinstance(arg, Tensor)), None)
        share = self.batch.share or Share(1)
        if source is not None and source.ndim and tag_of(source) is None:  # noqa: SIM102
            if not self.batch.is_weight_shaped(source):
                set_tag(source, share)
        modes = function_modes()
        set_function_modes([mode for mode in modes if mode is not self])
        try:
            return self.__torch_function__(func, (), args, kwargs)
        finally:
            set_function_modes(modes)

    def _route_for(self, func: Function) -> Route | None:
        route, rule = self._follower_for(func), axes.rule_for(operation_name(func))
        return functools.partial(axes.follow_axis, rule, route) if route and rule else route

    def _follower_for(self, func: Function) -> Route | None:
        name = operation_name(func)
        special: dict[Any, Route] = {
            F.batch_norm: self._batch_norm,
            F.instance_norm: self._instance_norm,
            batch_counts: self._batch_counts,
            torch.autograd.grad: self._autograd,
            Tensor.__bool__: self._branch,
        }
        if self._exact_random:
            special[F.scaled_dot_product_attention] = self._attention
            special[F.multi_head_attention_forward] = self._look_inside
        if func in special:
            return special[func]
        if name in OWN or name in _READS or name.startswith(("_foreach", "new_")):
            return None
        if name in draws.RANDOM:
            return self._draw
        if name in _RECURRENT and self._exact_random:
            return self._recurrent
        if (rule := reductions.rule_for(func)) is not None:
            return functools.partial(follow_reduction, rule)
        if name in mixing.STATISTICS:
            return mixing.follow_statistic
        if name in mixing.JOINS:
            return mixing.follow_join
        if name in mixing.SLICES:
            return mixing.follow_slice
        return _follow_move if name in _MOVES else follow

    def _branch(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        taken = func(*args, **kwargs)
        if torch.is_grad_enabled() and tag_of(args[0]) not in (None, WHOLE):
            outcomes = self.batch.branches.setdefault(site(), [])
            outcomes[:] = [*outcomes[-_REMEMBERED_BRANCHES:], taken]
        return taken

    def _draw(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        batch = self.batch
        if batch.rehearsing or not batch.forks_randomness or draws.is_idle(func, args, kwargs):
            return follow(func, args, kwargs)
        if kwargs.get("generator") is not None and (in_backward() or batch.randomness.in_pass):
            # A layer with a generator of its own may have to repeat the draw as it is.
            return follow(func, args, kwargs)
        tag, _ = scan(args, kwargs)
        share = tag if isinstance(tag, Share) else batch.share
        draw = draws.Draw(func, args, kwargs)
        result = draw.run(batch.randomness, share, tag)
        if tag is None and share is not None and share.total is not None:
            tag = WHOLE if draw.row_dimension(share, tag) is None else share
        if tag is not None:
            spread_tag(result, tag)
        return result

    def _attention(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return follow(func, args, kwargs)
        tag, _ = scan(args, kwargs)

        def dropout(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            set_tag(args[0], tag)
            return self._draw(func, args, kwargs)

        return follow(functools.partial(draws.attention_with_dropout, dropout), args, kwargs)

    def _look_inside(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a composite function so that the operations inside it come through here too."""
        redispatch = getattr(torch.overrides, "redispatch_function", None)
        if redispatch is None:
            self.batch.warn(
                func.__name__,
                f"With this version of torch, exact_random cannot reach the dropout inside "
                f"{func.__name__}, so it differs between layouts. Use torch 2.13 or later.",
            )
            return follow(func, args, kwargs)
        with self:
            return redispatch(func, (), args, kwargs)

    def _recurrent(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rate = next((arg for arg in args if isinstance(arg, float)), 0)
        if rate and torch.is_grad_enabled():
            self.batch.warn(
                "recurrent dropout",
                f"exact_random cannot reach the dropout inside the recurrent layer at {site()}, so "
                "it differs between layouts. Stack single layers with nn.Dropout between them.",
            )
        return follow(func, args, kwargs)

    def _batch_norm(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = inspect.signature(func).bind(*args, **kwargs)
        call.apply_defaults()
        x, mean, var, weight, bias, training, momentum, eps = call.arguments.values()
        batch, tag = self.batch, tag_of(x)
        if training and batch.in_parts:
            raise IsotrainError(
                f"{batch.module_holding(mean, weight)} needs the statistics of the whole batch, "
                "which a micro-batch does not have. Use micro=1, or put the layer in eval mode."
            )
        if not training or not batch.over_ranks or tag is WHOLE:
            return follow(func, args, kwargs)
        share = tag if isinstance(tag, Share) else batch.share

        def normalise(x: Tensor, mean: Any, var: Any, weight: Any, bias: Any) -> Tensor:
            if batch.rehearsing:
                return x * (1 if weight is None else weight.sum().to(x.dtype))
            filler = share is not None and share.filler
            return statistics.batch_norm(
                x, mean, var, weight, bias, momentum, eps, batch.mesh, filler
            )

        return follow(_on_plain_tensors(normalise), (x, mean, var, weight, bias), {})

    def _instance_norm(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        running = kwargs.get("running_mean")
        if running is not None and kwargs.get("use_input_stats", True):
            spread_tag(running, self.batch.share or Share(1))
        return follow(func, args, kwargs)

    def _batch_counts(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        batch, counts = self.batch, args[0]
        tag = tag_of(counts)
        share = tag if isinstance(tag, Share) else batch.share or Share(1)
        if batch.in_parts:
            # The totals join the loss's formula. Nothing can tell a part what came before it.
            earlier = torch.zeros_like(counts)
            doubt = (
                "An expert's capacity depends on the whole batch, which a micro-batch does not "
                "see. Use micro=1, or capacity_factor=None."
            )
            set_tag(earlier, share.doubting(doubt))
            term = Term("rows", counts, None, counts.dtype, site(), share)
            return earlier, attach(counts.clone(), term)
        if batch.rehearsing or not batch.over_ranks:
            return torch.zeros_like(counts), counts.clone()
        counts = counts.whole() if isinstance(counts, Wrapper) else counts
        table = counts.new_zeros((batch.mesh.data.size, *counts.shape))
        table[batch.mesh.data.index] = counts * (not share.filler)
        table = sum_over_ranks(table, batch.mesh, "a count of expert choices")
        return table[: batch.mesh.data.index].sum(0), table.sum(0)

    def _autograd(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.batch.mesh.layout.pp > 1:
            raise IsotrainError(
                f"torch.autograd.grad at {site()} cannot cross pipeline stages. Use a layout "
                "without pp."
            )
        outputs, inputs = (tree_leaves(arg) for arg in args[:2])
        formulas = [f for out in outputs if isinstance(out, Tensor) and (f := formula_of(out))]
        terms = [term for formula in formulas for term in terms_of(formula)]
        averaged = any(term.kind == "rows" and term.count is not None for term in terms)
        shares = [term.share for term in terms if term.share] + [scan(args, kwargs)[0]]
        share = next((found for found in shares if isinstance(found, Share)), None)
        self.batch.before_autograd()
        with backward_on_this_thread():
            inside = self._exact_random
            result = self._look_inside(func, args, kwargs) if inside else func(*args, **kwargs)
        if share is not None and (averaged or any(isinstance(x, nn.Parameter) for x in inputs)):
            share = share.doubting(
                f"torch.autograd.grad at {site()} gives the gradient over this rank's rows only. "
                "Differentiate a sum with respect to the inputs, or use engine.backward."
            )
            if any(isinstance(x, nn.Parameter) for x in inputs) and self.batch.over_ranks:
                self.batch.warn("autograd.grad", str(share.doubt))
        if share is not None:
            spread_tag(result, share)
        return result


never_compile_alone(Watcher.__torch_function__)


def _follow_move(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 and isinstance(args[1], Tensor):
        # `x.to(y)` takes no value from `y`.
        func, args = Tensor.to, (args[0], args[1].device, args[1].dtype, *args[2:])
    return follow(func, args, kwargs)


def _on_plain_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Have tensor subclasses treat `function` as one operation, and pass it plain tensors."""

    @functools.wraps(function)
    def whole_operation(*args: Any) -> Tensor:
        kinds = {type(arg) for arg in args if isinstance(arg, Wrapper)}
        if not kinds:
            return function(*args)
        first = min(kinds, key=lambda kind: kind.depth)
        return first.handle(function.__name__, whole_operation, args, {})  # type: ignore[no-any-return]

    return whole_operation
