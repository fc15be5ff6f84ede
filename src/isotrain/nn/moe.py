"""A mixture of feed-forward experts with top-k routing."""

import contextlib
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.errors import InputError
from isotrain.nn.functional import batch_counts, batch_mean, route_tokens, run_experts


class MoE(nn.Module):
    """Sends each token to its `top_k` experts. Returns their weighted sum and the balance loss.

    When an expert is full, first choices outrank second ones, then earlier tokens later ones; a
    choice that is dropped adds zero. The balance loss is `experts × Σ mean probability × share of
    choices`, which is 1 when the load is even.

    Args:
        width: The features of each token.
        hidden: The hidden features of each expert.
        experts: The number of experts.
        top_k: The experts for each token.
        capacity_factor: An expert takes at most `ceil(factor × top_k × tokens / experts)` of the
            global batch's tokens. None drops no token.
        min_capacity: The least capacity.
        noise: The standard deviation of Gaussian noise on the router's logits, in training.

    Examples:
        >>> y, balance = MoE(width=32, hidden=64, experts=4)(torch.randn(2, 16, 32))
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        top_k: int = 2,
        *,
        capacity_factor: float | None = None,
        min_capacity: int = 1,
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= experts:
            raise InputError(f"top_k={top_k} is not valid: give 1 to {experts}, the expert count.")
        if capacity_factor is not None and not 0 < capacity_factor < math.inf:
            raise InputError(
                f"capacity_factor={capacity_factor} is not valid: give a positive number, "
                "or None to drop no token."
            )
        if capacity_factor is None and min_capacity != 1:
            raise InputError("min_capacity needs a capacity_factor. Give one, or leave it out.")
        if not noise >= 0:
            raise InputError(f"noise={noise} is not valid: give 0 or more.")
        self.top_k, self.capacity_factor, self.min_capacity = top_k, capacity_factor, min_capacity
        self.router = Router(width, experts, noise)
        self.experts = Experts(width, hidden, experts)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.router(x).flatten(0, -2)
        tokens, experts = x.flatten(0, -2), probabilities.shape[-1]
        gates, choices = (part.T for part in probabilities.topk(self.top_k))  # (choice, token)
        # A lone gate stays a probability, or the router would get no gradient from it.
        if self.top_k > 1:
            gates = gates / gates.sum(0)

        chosen = choices.unsqueeze(-1) == torch.arange(experts, device=x.device)
        earlier, totals = batch_counts(chosen.sum(1))  # (choice, expert)
        shares = totals.sum(0).to(gates.dtype) / totals.sum()
        balance = experts * (batch_mean(probabilities) * shares).sum()

        room = None
        if self.capacity_factor is not None:
            # As a tensor, the number of experts cannot be taken for a count of rows.
            divisor = totals.new_full((1,), experts)
            fair_share = totals.sum().double() * self.capacity_factor / divisor
            capacity = fair_share.ceil().clamp(min=self.min_capacity)
            room = capacity - (totals.cumsum(0) - totals + earlier)
        mixed = route_tokens(self._route, tokens, choices, gates, chosen, room)
        return mixed.view_as(x), balance

    def _route(
        self, tokens: Tensor, choices: Tensor, gates: Tensor, chosen: Tensor, room: Tensor | None
    ) -> Tensor:
        """`room` is what each expert has left for each choice, after the rows before these."""
        if room is not None:
            chosen = chosen & (chosen.cumsum(1) <= room.unsqueeze(1))
            choices = torch.where(chosen.any(-1), choices, chosen.size(-1))
        counts = _on_host(chosen.sum((0, 1)), choices.numel())
        order = choices.flatten().argsort(stable=True)[: sum(counts)]
        results = self.experts(tokens[order % max(len(tokens), 1)], counts)
        # A slot for each choice keeps the sum free of atomic additions, and so repeatable.
        slots = results.new_zeros(choices.numel(), tokens.shape[-1]).index_copy(0, order, results)
        weighted: Tensor = slots.unflatten(0, choices.shape) * gates.to(slots.dtype).unsqueeze(-1)
        return weighted.sum(0)

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, capacity_factor={self.capacity_factor}"


class Router(nn.Module):
    """Each token's probability for each expert, in float32 or better."""

    def __init__(self, width: int, experts: int, noise: float) -> None:
        super().__init__()
        self.noise = noise
        self.weight = nn.Parameter(torch.empty(experts, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _init_as_linear(self.weight, self.weight.shape[-1])

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        with (
            contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
        ):
            logits = F.linear(x.to(dtype), self.weight.to(dtype))
        if self.training and self.noise:
            logits = logits + self.noise * torch.randn_like(logits)
        return logits.softmax(-1)


class Experts(nn.Module):
    """Two-layer GELU networks, with their weights stacked on a leading expert axis."""

    def __init__(self, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.up_weight = nn.Parameter(torch.empty(experts, hidden, width))
        self.up_bias = nn.Parameter(torch.empty(experts, hidden))
        self.down_weight = nn.Parameter(torch.empty(experts, width, hidden))
        self.down_bias = nn.Parameter(torch.empty(experts, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias in ((self.up_weight, self.up_bias), (self.down_weight, self.down_bias)):
            _init_as_linear(weight, weight.shape[-1])
            _init_as_linear(bias, weight.shape[-1])

    def forward(self, tokens: Tensor, counts: Sequence[int]) -> Tensor:
        weights = self.up_weight, self.up_bias, self.down_weight, self.down_bias
        return run_experts(tokens, counts, _feed_forward, *weights)


def _feed_forward(
    x: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor
) -> Tensor:
    return F.linear(F.gelu(F.linear(x, up_weight, up_bias)), down_weight, down_bias)


def _init_as_linear(parameter: Tensor, inputs: int) -> None:
    nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5)


def _on_host(counts: Tensor, choices: int) -> list[int]:
    """The counts as numbers. Meta tensors have none, so shape tracing sees an even spread."""
    if counts.is_meta:
        return [(choices + expert) // len(counts) for expert in range(len(counts))]
    return counts.tolist()
