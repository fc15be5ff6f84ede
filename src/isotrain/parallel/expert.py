"""Expert parallelism: each of `ep` ranks keeps some experts, and tokens travel to theirs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.batch.mode import current_routes
from isotrain.batch.rules.signature import leading
from isotrain.batch.tracker import RowTracker
from isotrain.errors import InputError, IsotrainError
from isotrain.nn.moe import Experts
from isotrain.parallel.data.buckets import DataParallelGroups
from isotrain.parallel.data.store import Store
from isotrain.parallel.intercept import Forward, intercept, swapped
from isotrain.sharding.regions import Region, full_region
from isotrain.sharding.wrapper import Wrapper, full_tensor_of
from isotrain.torch_internals import own_parameters, without_modes

# How transformers' layers of stacked experts are called.
_ROUTED = (
    ["hidden_states", "top_k_index", "top_k_weights"],
    ["hidden_states", "router_indices", "routing_weights"],
)


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """The modules whose weights are experts stacked on a leading axis."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Experts)
        or (own_parameters(module) and [*inspect.signature(module.forward).parameters] in _ROUTED)
    }


class ExpertParallel:
    def __init__(self, model: nn.Module, tracker: RowTracker, store: Store) -> None:
        self._tracker, self._store, self._mesh = tracker, store, tracker.mesh
        ranks = self._mesh.layout.ep
        self._modules = find_experts(model) if ranks > 1 else {}
        self._weights = {id(p) for m in self._modules.values() for p in m.parameters(recurse=False)}
        if ranks > 1 and not self._modules:
            tracker.warn(
                f"ep {type(model).__name__}",
                f"ep={ranks} has no effect on {type(model).__name__}, which has no layer of "
                "stacked experts. Use isotrain.nn.MoE, or leave ep out.",
            )
        for name, module in self._modules.items():
            if (count := len(next(module.parameters()))) < ranks:
                raise InputError(
                    f"{name!r} has {count} experts, too few for ep={ranks}. Use ep={count} or less."
                )
        if self._modules:
            self._group = self._mesh.along("ep", "ep")
            self._host = self._mesh.along("control", "ep", host=True)
            self._peers = DataParallelGroups.of(self._mesh, sharded=store.stage > 0, experts=True)

    def holds(self, parameter: Tensor) -> bool:
        return id(parameter) in self._weights

    def cut(
        self, parameter: Tensor, tensor_ranks: int
    ) -> tuple[tuple[Region, ...], DataParallelGroups, Callable[[Tensor], Tensor]]:
        """Each rank's experts, the ranks that hold the same, and how to use them all elsewhere."""
        edges, rest = self._edges(len(parameter)), full_region(parameter.shape[1:])
        regions = [(((start, stop),), *rest) for start, stop in pairwise(edges)]
        by_rank = tuple(region for region in regions for _ in range(tensor_ranks))
        return by_rank, self._peers, functools.partial(self._all_experts, edges)

    def apply(self) -> set[nn.Module]:
        for module in self._modules.values():
            route = self._sorted if isinstance(module, Experts) else self._routed
            intercept(module, functools.partial(self._around, route, module))
        return set(self._modules.values())

    def _edges(self, experts: int) -> list[int]:
        return [experts * rank // self._group.size for rank in range(self._group.size + 1)]

    def _all_experts(self, edges: list[int], unsharded: Tensor) -> Tensor:
        counts = [stop - start for start, stop in pairwise(edges)]
        copies = torch.cat([unsharded] * self._group.size)
        return self._exchange(copies, [len(unsharded)] * self._group.size, counts)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived: Tensor = _AllToAll.apply(rows, self, sent, received)  # type: ignore[no-untyped-call]
        return arrived

    def exchange_now(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self._mesh.rollcall.meet_data("sending tokens to their experts")
        return self._group.all_to_all(rows.contiguous(), sent, received)

    def _around(
        self,
        route: Callable[..., Tensor],
        module: nn.Module,
        forward: Forward,
        args: Any,
        kwargs: Any,
    ) -> Tensor:
        if nn.utils.parametrize.is_parametrized(module):
            raise IsotrainError(
                f"{type(module).__name__}'s weights are computed by a parametrization, such as "
                "peft's target_parameters, which needs all the experts on one rank. Leave ep out; "
                "zero=3 also shards them."
            )
        given = inspect.signature(module.forward).bind(*args, **kwargs).args

        def run(*given: Any) -> Tensor:
            table = own_parameters(module)
            if self._mesh.phase.dry_run:
                # Experts keep tokens apart, so anything else that does can stand in for them.
                is_spread = any(isinstance(p, Wrapper) for p in table.values())
                return given[0].tanh() if is_spread else forward(*given)  # type: ignore[no-any-return]
            places = [(table, name) for name, p in table.items() if p is not None]
            records = [self._store.record_of(table[name]) for _, name in places]
            pieces = [s.unsharded.requires_grad_(s.parameter.requires_grad) for s in records if s]
            experts = len(table[places[0][1]])
            plain = [full_tensor_of(x) if isinstance(x, Tensor) else x for x in given]
            with (
                self._store.unsharder.unsharded(self._store.units_of(filter(None, records))),
                swapped(places, pieces),
            ):
                return route(module, forward, experts, *plain)

        routes = current_routes()
        follow = self._tracker.propagator.follow if routes is None else routes.follow
        with without_modes():
            return follow(_experts, given, {}, run, leading(operands=3))  # type: ignore[no-any-return]

    def _dispatch(
        self, tokens: Tensor, counts: Sequence[int], compute: Callable[[Tensor, list[int]], Tensor]
    ) -> Tensor:
        """Each token's result from its expert, for tokens that are sorted by expert."""
        edges = self._edges(len(counts))
        self._mesh.rollcall.meet_data("sending tokens to their experts")
        first, last = edges[self._group.index], edges[self._group.index + 1]
        table = torch.tensor(self._host.gather_numbers(counts), device="cpu")[:, first:last]
        sent = [sum(counts[start:stop]) for start, stop in pairwise(edges)]
        received = table.sum(1).tolist()
        # They come rank by rank, and the experts want them expert by expert.
        order = _owners(table, tokens.device).argsort(stable=True)
        results = compute(self._exchange(tokens, sent, received)[order], table.sum(0).tolist())
        return self._exchange(results[order.argsort()], received, sent)

    def _sorted(
        self,
        module: nn.Module,
        forward: Forward,
        experts: int,
        tokens: Tensor,
        counts: Sequence[int],
    ) -> Tensor:
        return self._dispatch(tokens, counts, forward)

    def _routed(
        self,
        module: nn.Module,
        forward: Forward,
        experts: int,
        x: Tensor,
        choices: Tensor,
        gates: Tensor,
    ) -> Tensor:
        def compute(tokens: Tensor, counts: list[int]) -> Tensor:
            if not len(tokens):
                # Still a function of tokens and weights: the others wait for this rank in backward.
                return tokens + sum(p.sum() for p in module.parameters()).to(tokens.dtype)  # type: ignore[union-attr]
            owners = _owners(torch.tensor([counts], device="cpu"), tokens.device).unsqueeze(1)
            module.num_experts = len(counts)  # type: ignore[assignment]
            try:
                return forward(tokens, owners, gates.new_ones(owners.shape))  # type: ignore[no-any-return]
            finally:
                module.num_experts = experts  # type: ignore[assignment]

        chosen, order = choices.flatten().sort(stable=True)
        # The layer's one wait for the device. `bincount` would add more, to find its own size.
        ends = torch.searchsorted(chosen, torch.arange(experts + 1, device=x.device)).tolist()
        counts = [stop - start for start, stop in pairwise(ends)]
        results = self._dispatch(x[order // choices.size(1)], counts, compute)
        by_choice = results[order.argsort()].unflatten(0, choices.shape)
        mixed: Tensor = (by_choice * gates.unsqueeze(-1)).sum(1)
        return mixed.to(x.dtype)


def _experts() -> None:
    """Names the operation. Names are cached by function, so a new one each call would pile up."""


def _owners(counts: Tensor, device: torch.device) -> Tensor:
    """Each token's expert, from the host's table of how many tokens each sender has for each."""
    experts = torch.arange(counts.size(1), device="cpu").repeat(len(counts))
    # A blocking copy would wait for all that the device has yet to do.
    return experts.repeat_interleave(counts.flatten()).to(device, non_blocking=True)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, experts: ExpertParallel, sent: list[int], received: list[int]
    ) -> Tensor:
        ctx.way_back = experts, received, sent
        return experts.exchange_now(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None  # type: ignore[no-untyped-call]
