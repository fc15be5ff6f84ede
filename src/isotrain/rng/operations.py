"""Decide, for each random operation, whether it draws for rows, and draw accordingly."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.kernels import scaled_softmax
from isotrain.pytree import tensors_in
from isotrain.rng.shared import Randomness
from isotrain.sharding.batch import BatchShard
from isotrain.sharding.wrapper import Function, Wrapper, operation_name
from isotrain.torch_internals import tree_map_only

MASKS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d"})
_SIZED = frozenset({"rand", "randn", "randint", "normal"})
_LIKE = frozenset({"rand_like", "randn_like", "randint_like"})
_IN_PLACE = frozenset(
    """bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_
    uniform_""".split()  # noqa: SIM905
)
_OTHERS = frozenset(
    """alpha_dropout feature_alpha_dropout rrelu gumbel_softmax bernoulli multinomial poisson
    binomial randperm _standard_gamma _sample_dirichlet""".split()  # noqa: SIM905
)
# These take as many numbers from the stream, whatever values they are given.
_FIXED_COST = frozenset({"bernoulli", "gumbel_softmax", "multinomial", "normal"})
RANDOM = MASKS | _SIZED | _LIKE | _IN_PLACE | _OTHERS


def is_idle(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a dropout or a randomised activation draws nothing."""
    if "dropout" in operation_name(func):
        rate = args[1] if len(args) > 1 else kwargs.get("p")
        return not rate or not (args[2] if len(args) > 2 else kwargs.get("training", True))
    return kwargs.get("training") is False


def has_dropout_inside(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of attention or of a recurrent layer draws masks."""
    if (name := operation_name(func)) == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if name == "multi_head_attention_forward":
        return bool(args[10] and kwargs.get("training", True))
    place = next((place for place, arg in enumerate(args) if isinstance(arg, float)), None)
    return place is not None and bool(args[place] and args[place + 1])


class RandomOperation:
    """One call of a random operation."""

    def __init__(
        self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], has_rows: bool
    ) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.name = operation_name(func)
        self.source = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        self.shape = self._size() if self.source is None else tuple(self.source.shape)
        # One choice for each row from the same weights, as diffusion picks its time steps.
        replaces = args[2] if self.name == "multinomial" and args[2:] else kwargs.get("replacement")
        self.chooses = bool(replaces) and len(self.shape) == 1 and not has_rows
        if self.chooses:
            self.shape = (args[1] if len(args) > 1 else kwargs["num_samples"],)

    @property
    def ignores_values(self) -> bool:
        """Whether it draws the same numbers for any tensor of its source's shape."""
        is_alone = len(tensors_in((*self.args, *self.kwargs.values()))) == 1
        return is_alone and self.name in _LIKE | MASKS | _IN_PLACE

    @property
    def has_fixed_cost(self) -> bool:
        return self.name in _FIXED_COST

    def applied(self, noise: Tensor) -> Tensor:
        """The call's result, from what `resized` has drawn for it."""
        if (source := self.source) is None or self.name in _LIKE or self.chooses:
            return noise
        if self.name in _IN_PLACE:
            return source.copy_(noise)
        return source.mul_(noise) if self.kwargs.get("inplace") else source * noise

    def whole(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def row_dimension(self, batch: BatchShard | None, has_rows: bool) -> int | None:
        """Where the sizes put the rows in the result, or None for one draw for the whole batch."""
        shape = self.shape
        if batch is None or not shape or isinstance(self.source, nn.Parameter):
            return None
        if not has_rows and (self.name, shape) == ("rand", (1,)):
            return None  # A coin toss, even on a rank that has one row.
        if not has_rows and self.name in _LIKE:
            return None  # Shaped like something that no row went into, such as a gradient.
        if shape[0] == batch.rows:
            return 0
        if not has_rows and self.name not in MASKS:
            return None
        if len(shape) > 2 and shape[1] == batch.rows:
            return 1
        return 0 if has_rows or shape[0] % batch.rows == 0 else None

    def run(
        self, randomness: Randomness, batch: BatchShard | None, dim: int | None, segments: int
    ) -> Any:
        """`dim` has the rows, in as many `segments`, as after `torch.cat`."""
        in_pass = randomness.in_pass
        if dim is None or batch is None:
            return randomness.draw_once(self.whole) if in_pass else self.whole()
        randomness.row_draws += not in_pass
        fits = not in_pass and (dim, self.shape[0], segments) == (0, batch.rows, 1)
        if fits and (drawn := self.as_reference(batch)) is not None:
            return drawn
        if self.kwargs.get("generator") is not None:
            return self.whole()
        with randomness.for_rows(batch):
            if not randomness.exact or self.shape[dim] % batch.rows:
                return self.whole()
            return self._by_row(randomness, dim, batch.rows, segments)

    def as_reference(self, batch: BatchShard) -> Tensor | None:
        """This rank's rows of the reference's own draw for the whole batch, if that can be made."""
        total, source = batch.total, self.source
        if not total or isinstance(source, Wrapper) or "out" in self.kwargs:
            return None
        own = slice(batch.offset, batch.offset + batch.rows)
        if source is None or self.name in _LIKE or self.chooses:
            return self.resized(0, total)[own].clone()
        among_rows = self.name == "multinomial" and source.ndim == 1
        if among_rows or self.name not in _FIXED_COST | _IN_PLACE:
            return None

        def padded(tensor: Tensor) -> Tensor:
            if tensor.ndim != source.ndim or len(tensor) != batch.rows:
                return tensor
            places = torch.arange(total, device=tensor.device) - batch.offset
            return tensor[places.clamp(0, batch.rows - 1)]

        args, kwargs = tree_map_only(Tensor, padded, (self.args, self.kwargs))
        drawn: Tensor = self.func(*args, **kwargs)[own]
        return source.copy_(drawn) if self.name in _IN_PLACE else drawn.clone()

    def _by_row(self, randomness: Randomness, dim: int, rows: int, segments: int) -> Any:
        length, source = self.shape[dim] // rows, self.source
        is_blank = source is None or self.name in _LIKE or self.chooses
        if is_blank or self.name in MASKS or self.name in _IN_PLACE:
            parts = randomness.draw_by_row(lambda _: self.resized(dim, length), rows)
            pieces = zip(*(part.tensor_split(segments, dim) for part in parts), strict=True)
            return self.applied(torch.cat([piece for some in pieces for piece in some], dim))

        def on_row(row: int) -> Tensor:
            def cut(tensor: Tensor) -> Tensor:
                has_rows = tensor.shape[: dim + 1] == self.shape[: dim + 1]
                return tensor.narrow(dim, row * length, length) if has_rows else tensor

            args, kwargs = tree_map_only(Tensor, cut, (self.args, self.kwargs))
            return self.func(*args, **kwargs)  # type: ignore[no-any-return]

        return torch.cat(randomness.draw_by_row(on_row, rows), dim)

    def _size_position(self) -> int | None:
        return next((i for i, arg in enumerate(self.args) if isinstance(arg, Sequence)), None)

    def _size(self) -> tuple[int, ...]:
        if self.name not in _SIZED:
            return ()
        position = self._size_position()
        return tuple(
            self.kwargs.get("size", self.args if position is None else self.args[position])
        )

    def resized(self, dim: int, length: int) -> Tensor:
        """The same draw at another size; for dropout, its mask."""
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        args, kwargs, source = list(self.args), dict(self.kwargs), self.source
        if self.chooses and len(args) > 1:
            args[1] = length
        elif self.chooses:
            kwargs["num_samples"] = length
        elif source is not None:
            # The numbers fill memory in order, so channels-last images get them elsewhere.
            order = range(len(shape)) if source.is_contiguous() else source.dim_order()
            ones = torch.empty_permuted(shape, [*order], dtype=source.dtype, device=source.device)
            ones.fill_(1)
            args, kwargs = tree_map_only(
                Tensor, lambda t: ones if t is source else t, (args, kwargs)
            )
        elif "size" in kwargs:
            kwargs["size"] = shape
        elif (position := self._size_position()) is not None:
            args[position] = shape
        else:
            args = [shape]
        return self.func(*args, **kwargs)  # type: ignore[no-any-return]


def attention_with_dropout(
    dropout: Callable[[Tensor, float], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention spelled out, because the fused kernels draw their own masks."""
    if enable_gqa:
        repeat = functools.partial(torch.repeat_interleave, repeats=query.size(-3) // key.size(-3))
        key, value = repeat(key, dim=-3), repeat(value, dim=-3)
    scores = query @ key.transpose(-2, -1)
    weights = scaled_softmax(scores, scale or 1 / math.sqrt(query.size(-1)), attn_mask, is_causal)
    return dropout(weights, dropout_p).to(value.dtype) @ value
