"""A prepared model: what happens around its forward pass, and what a checkpoint sees of it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from isotrain.batch import nests
from isotrain.batch.context import GlobalBatch
from isotrain.batch.formula import attach, formula_of
from isotrain.batch.share import set_tag, tag_of
from isotrain.errors import IsotrainError
from isotrain.parallel.data.rounded import Rounded
from isotrain.parallel.data.store import Store
from isotrain.parallel.huggingface import assuming_unpacked_rows
from isotrain.parallel.intercept import Forward, swapped
from isotrain.parallel.materialize import still_unset
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import in_backward, own_parameters, without_modes

if TYPE_CHECKING:
    from isotrain.parallel.apply import Parallelism


class Site:
    """Some modules whose parameters are shown as pieces, and held whole, during one forward."""

    def __init__(self, modules: Iterable[nn.Module], store: Store, show: bool = True) -> None:
        self._store = store
        found = [
            ((table, name), slot)
            for table in map(own_parameters, modules)
            for name, parameter in table.items()
            if parameter is not None and (slot := store.slot_of(parameter)) and not slot.is_plain
        ]
        self.units = store.units_of(slot for _, slot in found)
        self._shown = [(place, slot) for place, slot in found if show and slot.region is not None]
        self.is_needed = bool(found)

    def shown(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # What has since been put in a parameter's place, as by pruning, is left there.
        shown = [((t, name), s) for (t, name), s in self._shown if t.get(name) is s.parameter]
        with without_modes():
            working = [self._store.working(slot) for _, slot in shown]
        with swapped([place for place, _ in shown], working):
            return forward(*args, **kwargs)

    def held(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool = False
    ) -> Any:
        if not self.units:
            return forward(*args, **kwargs)
        with self._store.residency.hold(self.units, keep):
            output = forward(*args, **kwargs)
            with without_modes():
                weights = {b.whole.data_ptr() for unit in self.units for b in unit.buckets}
                results = nests.tensors(output)
                for node in {t.grad_fn for t in results if t.grad_fn and not keep}:
                    node.register_prehook(self._store.residency.refuse_unarmed)
                views = [t for t in results if isinstance(t, Rounded) or _storage(t) in weights]
                # A view of a weight, such as a slice of a position table, is about to be freed.
                copies = {id(view): view.clone() for view in views}
                return (
                    nests.map_tensors(lambda t: copies.get(id(t), t), output) if views else output
                )


def _storage(tensor: Tensor) -> int:
    plain = not isinstance(tensor, Wrapper) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if plain else -1


class ParallelModel:
    def __init__(self, module: nn.Module, run: Parallelism) -> None:
        self.module = module
        self._run = run
        self._batch: GlobalBatch = run.batch
        self.unset: list[str] = []
        self.site: Site | None = None
        self.plan: Any = None
        parameters = inspect.signature(module.forward).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        config = getattr(module, "config", None)
        configs = config, getattr(config, "text_config", None)
        caches = any(getattr(each, "use_cache", None) is not None for each in configs)
        self._takes_use_cache = caches and (takes_any or "use_cache" in parameters)

    def tensors(self) -> dict[str, Tensor]:
        entries = self.module.state_dict(keep_vars=True)
        return {name: value for name, value in entries.items() if not name.endswith("_extra_state")}

    def loaded(self) -> None:
        self._run.mesh.edits += 1
        if self._run.store is not None:
            self._run.store.before_edit()
        if self.unset:
            self.unset = still_unset(self.module, self._run.mesh)

    def around(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The whole model's forward pass."""
        run, batch = self._run, self._batch
        if not in_backward():
            # This may be another thread, or another Engine may have been made since.
            run.watch()
        with without_modes():
            self._check_ready()
            outermost = run.entering_model()
            given, kwargs = kwargs, self._without_cache(kwargs)
            share = batch.share_of((args, kwargs)) if batch.watched else None
            if share is not None:
                batch.mark((args, kwargs), share)

        def whole_pass(*args: Any, **kwargs: Any) -> Any:
            if self.site is None:
                return forward(*args, **kwargs)
            site = self.site
            return site.held(lambda: site.shown(forward, args, kwargs), (), {}, keep=True)

        with ExitStack() as stack:
            stack.enter_context(self._inside())
            # Positions that the model numbers itself are never packed.
            if kwargs is not given and len(args) < 2 and given.get("position_ids") is None:
                stack.enter_context(assuming_unpacked_rows())
            if share is not None:
                stack.enter_context(batch.working_on(share))
            if run.pipeline is not None:
                output = run.pipeline.run_model(self._seeded(whole_pass), args, kwargs)
            else:
                output = self._seeded(whole_pass)(*args, **kwargs)
            with without_modes():
                if outermost and run.mesh.layout.model_ranks > 1:
                    output = nests.map_tensors(_made_plain, output)
                if share is not None:
                    batch.mark_output(output, share)
        run.leaving_model()
        return output

    def _seeded(self, forward: Forward) -> Forward:
        batch = self._batch

        def seeded(*args: Any, **kwargs: Any) -> Any:
            if batch.share is None or not batch.forks_randomness:
                return forward(*args, **kwargs)
            with batch.randomness.forward_pass(batch.share, self.module.training):
                return forward(*args, **kwargs)

        return seeded

    @contextmanager
    def _inside(self) -> Iterator[None]:
        store = self._run.store
        with self._run.communicating():
            if store is not None:
                store.forward_depth += 1
            try:
                yield
            finally:
                if store is not None:
                    store.forward_depth -= 1

    def _check_ready(self) -> None:
        if self.unset:
            self.unset = still_unset(self.module, self._run.mesh)
        if self.unset:
            raise IsotrainError(
                f"These tensors were built on the meta device and have no values yet: "
                f"{', '.join(self.unset)}. Call engine.load_weights, or give their modules a "
                "reset_parameters method."
            )

    def _without_cache(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """transformers fills a key-value cache even in training, which must not happen twice."""
        layout = self._run.mesh.layout
        repeats = layout.recompute != "none" and torch.is_grad_enabled()
        if layout.pp > 1 and (kwargs.get("use_cache") or kwargs.get("past_key_values") is not None):
            raise IsotrainError(
                "A key-value cache cannot span pipeline stages. Pass use_cache=False, or generate "
                "from the saved model."
            )
        # A cache would hold on to split tensors, and make each compiled block a graph of its own.
        hinders = layout.model_ranks > 1 or self._run.compiles
        unwanted = hinders and torch.is_grad_enabled() and "use_cache" not in kwargs
        if self._takes_use_cache and (repeats or unwanted or layout.pp > 1):
            return {**kwargs, "use_cache": False}
        return kwargs


def _made_plain(tensor: Tensor) -> Tensor:
    """Losses and results without a gradient become plain. The rest stay where they are."""
    if not isinstance(tensor, Wrapper) or (tensor.ndim and tensor.requires_grad):
        return tensor
    whole, formula = tensor.whole(), formula_of(tensor)
    set_tag(whole, tag_of(tensor))
    return whole if formula is None else attach(whole, formula)
