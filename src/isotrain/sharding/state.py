"""What a checkpoint sees of a run, whatever the layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from isotrain.sharding.spec import ShardingSpec


class ModelState(Protocol):
    """A prepared model."""

    @property
    def module(self) -> nn.Module: ...

    def tensors(self) -> dict[str, Tensor]:
        """The live weights and buffers under the reference's `state_dict` names.

        Each is `Sharded`, or plain and the same on every rank. Tied names give the same object.
        Under half-precision weights these are the float32 master copies. Load by writing in place.
        """
        ...

    def loaded(self) -> None:
        """Called on every rank once `tensors` have been written to."""
        ...


class OptimizerState(Protocol):
    """A prepared optimizer."""

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def parameters(self) -> list[dict[str, Tensor]]:
        """Each parameter group's live parameters, by name, as `ModelState.tensors` gives them."""
        ...

    def state(self) -> dict[str, dict[str, Any]]:
        """By parameter name, its live state: `Sharded` or plain tensors, and numbers.

        Every rank lists the same entries. A parameter that has never been stepped has none.
        """
        ...

    def clear(self) -> None:
        """Forget the state of every parameter."""
        ...

    def state_spec(self, name: str, key: str, shape: Sequence[int]) -> ShardingSpec | None:
        """How `allocate` would shard an entry; None if it is whole on every rank."""
        ...

    def allocate(self, name: str, key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Make one entry of a parameter's state, sharded as this layout needs, to load into."""
        ...

    def assign(self, name: str, key: str, value: Any) -> None:
        """Set an entry of a parameter's state that is not a tensor."""
        ...

    def loaded(self) -> None:
        """Called on every rank once parameters or state have been written to."""
        ...


class Stateful(Protocol):
    """Schedulers, loaders, the loss scale, and whatever the user registers."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def shared_state(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """Entries of an optimizer's state that belong to no parameter, such as a global count."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
