"""The distributed optimizer (ZeRO): the user's own, stepping only this rank's shards."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from isotrain.errors import IsotrainError
from isotrain.parallel.data.buckets import Bucket, ParamRecord
from isotrain.parallel.data.offload import Offload
from isotrain.parallel.data.offload_buffers import offload_buffer_for
from isotrain.parallel.data.overlapped_step import step_and_all_gather
from isotrain.parallel.data.proxies import OptimizerShard, turned_into
from isotrain.parallel.data.store import Store
from isotrain.precision.policy import Policy
from isotrain.sharding.sharded import Sharded, elements, local_elements
from isotrain.sharding.spec import ShardingSpec
from isotrain.sharding.state import shared_state
from isotrain.torch_internals import mark_as_stepped, step_hooks_outside

# These update each element from that element alone, so any shard of a parameter can be stepped.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


class _Proxy(NamedTuple):
    parameter: Tensor
    tensor: Tensor
    spec: ShardingSpec | None
    # Set if this rank's shard of it is about to change.
    bucket: Bucket | None
    # The parameter's state before the step.
    state: dict[str, Any] | None


class ParallelOptimizer:
    """Outside `step`, the optimizer holds the user's parameters, and its state has their shapes.

    During `step` it holds proxies: plain flat tensors if it is elementwise, and otherwise the
    parameters themselves, turned into `OptimizerShard` ones.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        store: Store | None,
        policy: Policy,
        names: Callable[[], dict[int, str]],
    ) -> None:
        self.optimizer, self._store, self._policy, self._names = optimizer, store, policy, names
        self.own_step = optimizer.step
        self._known: list[Tensor] = []
        kind = type(optimizer)
        self._elementwise = any(kind.step is known.step for known in ELEMENTWISE)
        self.shards = self._elementwise or getattr(kind, "shards_exactly", False)
        self._offload: Offload | None = None
        if self._store is None:
            return
        layout = self._store.mesh.layout
        self.shards = (
            self.shards or layout.zero is not None or layout.replicas > 1
        ) and layout.zero != 0
        if (buffer := offload_buffer_for(layout.offload, self._store.mesh.device)) is not None:
            self._offload = Offload(optimizer, buffer)
        self._refuse_what_cannot_be_exact()

    def all_parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def has_new_parameters(self) -> bool:
        """Whether the parameters are others than at the last call."""
        known, self._known = self._known, self.all_parameters()
        return len(known) != len(self._known) or not all(map(operator.is_, known, self._known))

    def move_to(self, device: torch.device) -> None:
        """Move all that the optimizer holds, as if its parameters had been there from the start."""
        optimizer = self.optimizer
        # The first step copies this rank's shard of these, so that none is unsharded on the device.
        left = {
            id(value)
            for parameter in self.all_parameters()
            if self._spec_of(parameter) is not None
            for key, value in optimizer.state.get(parameter, {}).items()
            if _follows(parameter.shape, key, value)
        }
        for tensor in _held_by(optimizer, left):
            for each in (tensor, tensor.grad if tensor.is_leaf else None):
                if each is not None and each.device != device and not each.is_meta:
                    each.data = each.data.to(device)

    def _refuse_what_cannot_be_exact(self) -> None:
        assert self._store is not None
        layout, name = self._store.mesh.layout, type(self.optimizer).__name__
        if isinstance(self.optimizer, optim.SparseAdam):
            raise IsotrainError(
                f"{name} needs sparse gradients, which cannot be summed over ranks. Use Adam, with "
                "sparse=False in the embedding."
            )
        cut = layout.tp > 1 or layout.pp > 1 or layout.ep > 1
        if isinstance(self.optimizer, optim.LBFGS) and (cut or (self.shards and layout.dp != 1)):
            raise IsotrainError(
                f"{name} works on all parameters as one vector, so it cannot be sharded. Use a "
                "layout with zero=0, and without tp, pp or ep."
            )
        low_precision = any(record.compute_dtype != record.dtype for record in self._store.records)
        wraps = any(isinstance(value, optim.Optimizer) for value in vars(self.optimizer).values())
        if wraps and (cut or (self.shards and layout.dp != 1) or low_precision):
            raise IsotrainError(
                f"{name} wraps another optimizer, whose state cannot be sharded. Use a layout with "
                "zero=0, without tp, pp or ep, and float32 weights."
            )
        if isinstance(self.optimizer, optim.LBFGS) and self._policy.scaler is not None:
            raise IsotrainError(f"{name} cannot skip a step when fp16 overflows. Use bf16 or fp32.")
        if self._offload is not None and not self._elementwise:
            kinds = ", ".join(kind.__name__ for kind in ELEMENTWISE)
            raise IsotrainError(
                f"offload={layout.offload} steps a slice of the state at a time, which may not be "
                f"exact for {name}. Leave offload out, or use one of {kinds}."
            )
        if any(group.get("differentiable") for group in self.optimizer.param_groups):
            raise IsotrainError(f"{name} cannot be differentiable=True in a parallel layout.")

    def calls_closure(self) -> bool:
        """Whether a closure goes to the optimizer, which calls it many times, or runs before it."""
        if isinstance(self.optimizer, optim.LBFGS):
            return True
        if not type(self.optimizer).step.__module__.startswith(("torch.optim.", "isotrain.")):
            raise IsotrainError(
                f"{type(self.optimizer).__name__} cannot take a closure in a parallel layout. Run "
                "the forward and backward passes first, then call step()."
            )
        return False

    def check_settings(self) -> None:
        assert self._store is not None
        groups = self.optimizer.param_groups
        settings = [value for group in groups for value in group.values() if type(value) is float]
        problem = (
            f"The optimizer's settings differ between ranks; here they are {settings}. Drive a "
            "scheduler with a global value, from engine.backward or engine.gather."
        )
        self._store.mesh.rollcall.check("optimizer.step", hash(tuple(settings)), problem)

    def skip(self) -> None:
        # Schedulers warn if they are stepped before their optimizer ever was.
        mark_as_stepped(self.optimizer)

    def step_shards(self, **kwargs: Any) -> None:
        with step_hooks_outside(self.optimizer):
            self._update(**kwargs)

    def _update(self, **kwargs: Any) -> None:
        assert self._store is not None
        store, started = self._store, list[Bucket]()
        with self._with_proxies() as proxies:
            stepped = {id(each.tensor): each.bucket for each in proxies if each.bucket}
            if self._offload is not None:
                originals = {new: old for old, new, *_ in proxies if new is not old}
                self._offload.step(self.own_step, originals)
            elif self._elementwise and not kwargs:
                started = step_and_all_gather(self.optimizer, self.own_step, stepped)
            else:
                self.own_step(**kwargs)
        store.all_gather({*stepped.values()} - {*started})
        for bucket in started:
            bucket.wait()

    def _spec_of(self, parameter: Tensor) -> tuple[ParamRecord, ShardingSpec] | None:
        """How the optimizer's work on a parameter is divided, if it is."""
        if self._store is None or (record := self._store.record_of(parameter)) is None:
            return None
        divides = self.shards or record.bucket.is_divided
        spec = record.divided if divides else record.held
        as_it_is = record.is_plain and spec.shards.size == 1 and self._offload is None
        return None if as_it_is else (record, spec)

    @contextmanager
    def _with_proxies(self) -> Iterator[list[_Proxy]]:
        """Swap the proxies in, with their gradients and their state."""
        assert self._store is not None
        optimizer = self.optimizer
        groups, state = [dict(group) for group in optimizer.param_groups], optimizer.state
        optimizer.state = defaultdict(dict, shared_state(optimizer))
        proxies: list[_Proxy] = []
        disguises = {}
        try:
            for group in optimizer.param_groups:
                parameters, group["params"] = group["params"], []
                for parameter in parameters:
                    proxy, spec, bucket, entries = parameter, None, None, state.get(parameter)
                    if (place := self._spec_of(parameter)) is not None:
                        record, spec = place
                        self._store.check_in_place(record)
                        proxy = self._proxy(record, spec)
                        if spec is record.divided and proxy.grad is not None:
                            bucket = record.bucket
                        if not self._elementwise:
                            disguises[parameter], proxy = proxy, parameter
                    if entries is not None:
                        optimizer.state[proxy] = self._inward(entries, parameter, spec)
                    group["params"].append(proxy)
                    proxies.append(_Proxy(parameter, proxy, spec, bucket, entries))
                self._choose_fused(group)
            with turned_into(disguises):
                yield proxies
        finally:
            for parameter, proxy, spec, _, before in proxies:
                if proxy is not parameter:
                    proxy.grad = None
                if (entries := optimizer.state.get(proxy)) is not None:
                    if proxy is not parameter and spec is not None:
                        entries = _outward(entries, before or {}, proxy, spec)
                    state[parameter] = entries
            for group, given in zip(optimizer.param_groups, groups, strict=True):
                group.update({key: given[key] for key in ("params", "fused") if key in given})
            state.update(shared_state(optimizer))
            optimizer.state = state

    def _proxy(self, record: ParamRecord, spec: ShardingSpec) -> Tensor:
        flat_unsharded = spec is not record.divided
        weights = record.bucket.full[record.within_bucket] if flat_unsharded else record.local_shard
        proxy = weights if self._elementwise else OptimizerShard(weights, spec)
        if (gradient := record.parameter.grad) is not None:
            flat = elements(gradient, spec)
            proxy.grad = flat if self._elementwise else OptimizerShard(flat, spec)
        return proxy

    def _inward(self, entries: dict[str, Any], parameter: Tensor, spec: ShardingSpec | None) -> Any:
        if spec is None:
            return entries
        converted = {}
        for key, value in entries.items():
            in_place = type(value) is Sharded and value.spec is spec
            if in_place and self._offload is not None:
                in_place = value.local is self._room(parameter, key, spec, value.dtype)
            if not in_place and _follows(spec.shape, key, value):
                # State from before prepare, from load_state_dict, or that the script has replaced.
                own = elements(value, spec)
                value = Sharded(self._room(parameter, key, spec, value.dtype).copy_(own), spec)
            converted[key] = local_elements(value) if self._elementwise else value
        return converted

    def _room(self, parameter: Tensor, key: str, spec: ShardingSpec, dtype: torch.dtype) -> Tensor:
        """Where this rank's elements of one entry of the state are to be kept."""
        count = spec.stop - spec.start
        if self._offload is not None:
            return self._offload.home(parameter, key, count, dtype)
        return torch.empty(count, dtype=dtype, device=parameter.device)

    def _choose_fused(self, group: dict[str, Any]) -> None:
        left_to_torch = group.get("fused", False) is None and group.get("foreach") is None
        if not (isinstance(self.optimizer, optim.Adam) and self._elementwise and left_to_torch):
            return
        tensors = group["params"]
        if group["capturable"] or not all(
            p.is_floating_point() and p.is_contiguous() for p in tensors
        ):
            return
        group["fused"] = True
        # The fused kernels keep their step counts beside the weights.
        for p in tensors:
            if (entries := self.optimizer.state.get(p)) and entries["step"].device != p.device:
                entries["step"] = entries["step"].to(p.device, torch.float32)

    def parameters(self) -> list[dict[str, Tensor]]:
        names = self._names()
        groups = [{names[id(p)]: p for p in g["params"]} for g in self.optimizer.param_groups]
        self._by_name = {name: p for group in groups for name, p in group.items()}
        return groups

    def state(self) -> dict[str, dict[str, Any]]:
        names, state = self._names(), self.optimizer.state
        return {names[id(p)]: state[p] for p in self.all_parameters() if state.get(p)}

    def clear(self) -> None:
        self.optimizer.state.clear()

    def state_spec(self, name: str, key: str, shape: Sequence[int]) -> ShardingSpec | None:
        parameter = self._by_name[name]
        follows = tuple(shape) == parameter.shape and (shape or key not in _COUNTERS)
        return place[1] if follows and (place := self._spec_of(parameter)) else None

    def allocate(self, name: str, key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        parameter = self._by_name[name]
        group = next(
            g for g in self.optimizer.param_groups if any(p is parameter for p in g["params"])
        )
        on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
        device = "cpu" if on_host else parameter.device
        if (spec := self.state_spec(name, key, shape)) is not None:
            value: Tensor = Sharded(self._room(parameter, key, spec, dtype), spec)
        else:
            value = torch.empty(shape, dtype=dtype, device=device)
        self.assign(name, key, value)
        return value

    def assign(self, name: str, key: str, value: Any) -> None:
        self.optimizer.state[self._by_name[name]][key] = value

    def loaded(self) -> None:
        if self._store is not None:
            self._store.before_edit()


# State that is one number, even beside a parameter that is one number too.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})


def _held_by(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """An optimizer's parameters, state and attributes, less what torch keeps on the host."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: Iterable[Any] = ()
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, optim.Optimizer):
        for group in value.param_groups:
            if not (group.get("fused") or group.get("capturable")):
                steps = (value.state.get(p, {}).get("step") for p in group["params"])
                settings = (x for key, x in group.items() if key != "params")
                seen.update(map(id, (*steps, *settings)))
        inner = vars(value).values()
    elif isinstance(value, dict | list | tuple):
        inner = value.values() if isinstance(value, dict) else value
    for item in inner:
        yield from _held_by(item, seen)


def _outward(
    entries: dict[str, Any], before: dict[str, Any], proxy: Tensor, spec: ShardingSpec
) -> dict[str, Any]:
    """A flat proxy's state, with its parameter's shape."""
    for key, value in entries.items():
        if type(old := before.get(key)) is Sharded and old.local is value:
            entries[key] = old
        elif old is not value and _follows(proxy.shape, key, value):
            entries[key] = Sharded(value, spec)
    return entries


def _follows(shape: Sequence[int], key: str, value: Any) -> bool:
    """Whether an entry of the state has a value for each element of a parameter of this shape."""
    scalar = not shape and key in _COUNTERS
    return isinstance(value, Tensor) and value.shape == shape and not scalar
