"""Parameters as a custom optimizer sees them: the same objects, holding this rank's shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from isotrain.errors import IsotrainError
from isotrain.sharding.sharded import Sharded
from isotrain.sharding.wrapper import Function
from isotrain.torch_internals import mark_as_parameter, swap_contents


class OptimizerShard(Sharded):
    """A weight or its gradient, on which any algorithm gives one process's result."""

    @classmethod
    def handle(
        cls, name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if name in ("data_ptr", "untyped_storage", "storage"):
            raise IsotrainError(
                "This optimizer reads its parameters' memory directly, so it cannot step sharded "
                "ones. Use a layout with zero=0, and without tp, pp or ep."
            )
        return Sharded.handle(name, func, args, kwargs)


@contextmanager
def turned_into(proxies: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Inside, each parameter is its proxy, but keeps its identity and its attributes.

    Optimizers look parameters up in tables of their own, and read marks such as `p.lr_scale`.
    """
    with ExitStack() as stack:
        for parameter, proxy in proxies.items():
            stack.enter_context(_turned_into(parameter, proxy))
        yield


@contextmanager
def _turned_into(parameter: Tensor, proxy: Tensor) -> Iterator[None]:
    mark_as_parameter(proxy.requires_grad_(parameter.requires_grad))
    own = dict(vars(proxy))
    vars(proxy).update(vars(parameter) | own)
    swap_contents(parameter, proxy)
    try:
        yield
    finally:
        swap_contents(parameter, proxy)
        vars(parameter).update({k: v for k, v in vars(proxy).items() if k not in own})
        if proxy.grad is None:
            parameter.grad = None
