"""The steps of a layer that look beyond one row of the batch, or beyond one rank's experts.

Each body is the one-process meaning. A parallel layout overrides them through `torch.overrides`,
as it does the functions of `torch.nn.functional`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

_PLAIN = torch.empty(0, device="meta")


def batch_mean(values: Tensor) -> Tensor:
    """The mean over dimension 0, which runs over the tokens of the global batch."""
    if has_torch_function((values,)):
        return handle_torch_function(batch_mean, (values,), values)
    return values.mean(0)


def batch_counts(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Given counts over the rows at hand: the same counts over earlier rows, and over all rows."""
    if has_torch_function((counts,)):
        return handle_torch_function(batch_counts, (counts,), counts)
    return torch.zeros_like(counts), counts


def route_tokens(route: Callable[..., Tensor], tokens: Tensor, *others: Tensor | None) -> Tensor:
    """`route(tokens, choices, gates, ...)`, which gives each token a result of its own."""
    # Only function modes are asked: tensor subclasses follow the operations inside.
    if has_torch_function((_PLAIN,)):
        return handle_torch_function(route_tokens, (), route, tokens, *others)
    return route(tokens, *others)


def run_experts(
    tokens: Tensor, counts: Sequence[int], expert: Callable[..., Tensor], *weights: Tensor
) -> Tensor:
    """Each token's result from its expert, in the order of `tokens`.

    `tokens` is sorted by expert, and `counts[e]` of them go to expert `e`. Each of `weights` has a
    leading expert axis, and expert `e` computes `expert(its_tokens, *(w[e] for w in weights))`.
    """
    if has_torch_function(operands := (tokens, *weights)):
        return handle_torch_function(run_experts, operands, tokens, counts, expert, *weights)
    # One unbind, where indexing would allocate a whole gradient for each expert.
    shares = zip(tokens.split(list(counts)), *(w.unbind() for w in weights), strict=True)
    return torch.cat([expert(*share) for share in shares])
