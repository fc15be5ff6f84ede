"""A prepared model: its weights around a forward pass, and what a checkpoint sees of it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from isotrain import pytree
from isotrain.batch.states import with_state_of
from isotrain.errors import IsotrainError
from isotrain.parallel.data.rounded import Rounded
from isotrain.parallel.data.store import Store
from isotrain.parallel.huggingface import assuming_unpacked_rows
from isotrain.parallel.intercept import Forward, swapped
from isotrain.parallel.materialize import still_unset
from isotrain.parallel.quantized import QuantizedState
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import own_parameters, without_modes

if TYPE_CHECKING:
    from isotrain.parallel.tensor import TensorParallel


class ParameterSwap:
    """During a forward pass, some modules' sharded parameters are unsharded and swapped in."""

    def __init__(self, modules: Iterable[nn.Module], store: Store, show: bool = True) -> None:
        self._store = store
        found = [
            ((table, name), record)
            for table in map(own_parameters, modules)
            for name, parameter in table.items()
            if parameter is not None
            and (record := store.record_of(parameter))
            and not record.is_plain
        ]
        self.units = store.units_of(record for _, record in found)
        self._shown = [
            (place, record) for place, record in found if show and record.region is not None
        ]
        self.is_needed = bool(found)

    def swapped(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # What has since been put in a parameter's place, as by pruning, is left there.
        shown = [((t, name), s) for (t, name), s in self._shown if t.get(name) is s.parameter]
        with without_modes():
            working = [self._store.working(record) for _, record in shown]
        with swapped([place for place, _ in shown], working):
            return forward(*args, **kwargs)

    def unsharded(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool = False
    ) -> Any:
        if not self.units:
            return forward(*args, **kwargs)
        with self._store.unsharder.unsharded(self.units, keep):
            output = forward(*args, **kwargs)
            with without_modes():
                weights = {b.full.data_ptr() for unit in self.units for b in unit.buckets}
                results = pytree.tensors(output)
                for node in {t.grad_fn for t in results if t.grad_fn and not keep}:
                    node.register_prehook(self._store.unsharder.refuse_without_hooks)
                views = [t for t in results if isinstance(t, Rounded) or _storage(t) in weights]
                # A view of a weight, such as a slice of a position table, is about to be freed.
                copies = {id(view): with_state_of(view, view.clone()) for view in views}
                return (
                    pytree.map_tensors(lambda t: copies.get(id(t), t), output) if views else output
                )


def _storage(tensor: Tensor) -> int:
    plain = not isinstance(tensor, Wrapper) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if plain else -1


class ParallelModel:
    def __init__(
        self, module: nn.Module, mesh: Mesh, store: Store | None, compiles: bool = False
    ) -> None:
        self.module, self._mesh, self._store, self._compiles = module, mesh, store, compiles
        self.unset: list[str] = []
        self._quantized = QuantizedState(module)
        # The parameters outside the blocks.
        self.outer: ParameterSwap | None = None
        self.tensor: TensorParallel | None = None
        self.plan: Any = None
        self.takes_use_cache = _takes_use_cache(module)

    def for_part(self, module: nn.Module) -> ParallelModel:
        """For a forward pass that begins at one of its modules."""
        part = copy.copy(self)
        part.module, part.takes_use_cache = module, _takes_use_cache(module)
        return part

    def tensors(self) -> dict[str, Tensor]:
        entries = self.module.state_dict(keep_vars=True)
        tensors = {name: t for name, t in entries.items() if not name.endswith("_extra_state")}
        return self._quantized.lasting(tensors)

    def loaded(self) -> None:
        self._mesh.phase.edits += 1
        self._quantized.loaded()
        if self._store is not None:
            self._store.before_edit()
        if self.unset:
            self.unset = still_unset(self.module, self._mesh)

    def checked(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments for a forward pass, if one can run."""
        self._check_ready()
        return self._without_cache(kwargs)

    def with_weights(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Positions that a model numbers itself are never packed.
        has_positions = len(args) > 1 or kwargs.get("position_ids") is not None
        is_unpacked = kwargs.get("use_cache") is False and not has_positions
        with assuming_unpacked_rows() if is_unpacked else nullcontext():
            if (outer := self.outer) is None:
                return forward(*args, **kwargs)
            return outer.unsharded(lambda: outer.swapped(forward, args, kwargs), (), {}, keep=True)

    def drop_shared_inputs(self) -> None:
        if self.tensor is not None:
            self.tensor.submesh.recent_inputs.clear()

    def _check_ready(self) -> None:
        if self.unset:
            self.unset = still_unset(self.module, self._mesh)
        if self.unset:
            raise IsotrainError(
                f"These tensors were built on the meta device and have no values yet: "
                f"{', '.join(self.unset)}. Call engine.load_weights, or give their modules a "
                "reset_parameters method."
            )

    def _without_cache(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """transformers fills a key-value cache even in training, which must not happen twice."""
        layout = self._mesh.layout
        repeats = layout.recompute != "none" and torch.is_grad_enabled()
        if layout.pp > 1 and (kwargs.get("use_cache") or kwargs.get("past_key_values") is not None):
            raise IsotrainError(
                "A key-value cache cannot span pipeline stages. Pass use_cache=False, or generate "
                "from the saved model."
            )
        # A cache would hold on to split tensors, and make each compiled block a graph of its own.
        hinders = layout.model_ranks > 1 or self._compiles
        unwanted = hinders and torch.is_grad_enabled() and "use_cache" not in kwargs
        if self.takes_use_cache and (repeats or unwanted or layout.pp > 1):
            return {**kwargs, "use_cache": False}
        return kwargs


def _takes_use_cache(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    config = getattr(module, "config", None)
    configs = config, getattr(config, "text_config", None)
    caches = any(getattr(each, "use_cache", None) is not None for each in configs)
    return caches and (takes_any or "use_cache" in parameters)
