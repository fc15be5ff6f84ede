"""Flat parameter buckets, which the data-parallel ranks shard, and a record of each parameter."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from isotrain.errors import IsotrainError
from isotrain.layout import Layout
from isotrain.runtime.group import FINISHED, Group, Pending
from isotrain.runtime.mesh import DATA_AXES, Mesh
from isotrain.sharding.regions import Region, full_region, region_shape, take
from isotrain.sharding.spec import ShardingSpec
from isotrain.torch_internals import foreach, version

# A bucket's size. Each collective has a fixed cost, which a smaller one would not outweigh.
_BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 32 << 20}
# Smaller blocks share their buckets.
LEAST_BYTES = 2 << 20
# In elements. Matrix kernels want weights on 16-byte boundaries, and NCCL's want shards there.
ALIGNMENT = 8


@dataclass(eq=False)
class DataParallelGroups:
    """The ranks that hold the same weights: `shards` divide it, and `replicas` repeat that."""

    model: Group
    everyone: Group
    shards: Group
    replicas: Group
    weights: Group
    alone: Group

    @classmethod
    def of(cls, mesh: Mesh, sharded: bool, experts: bool = False) -> DataParallelGroups:
        axes = tuple(axis for axis in DATA_AXES if not (experts and axis == "ep"))
        shards = axes[1:] if sharded else ()
        replicas = tuple(axis for axis in axes if axis not in shards)
        return cls(
            mesh.along("weights", *mesh.model_axes, *["ep"] * experts),
            mesh.along("dp", *axes, purpose="gradients"),
            mesh.along("dp", *shards, purpose="gradients"),
            mesh.along("dp", *replicas, purpose="gradients"),
            mesh.along("dp", *shards, purpose="weights"),
            mesh.along("dp"),
        )


@dataclass(eq=False)
class ParamRecord:
    """One parameter. `regions` gives each `pp`, `cp` and `tp` rank's shard of it."""

    name: str
    parameter: nn.Parameter
    groups: DataParallelGroups
    regions: tuple[Region | None, ...]
    compute_dtype: torch.dtype
    # The pipeline stages that use it.
    stages: tuple[int, ...] = (0,)
    # What modules see in place of `unsharded`, where that is one model-parallel shard.
    present: Callable[[Tensor], Tensor] | None = None
    # The dtype that autocast is expected to round it to, in which zero=3 may gather it.
    rounded_to: torch.dtype | None = None

    index: int = field(init=False)
    bucket: Bucket = field(init=False)
    offset: int = field(init=False)
    # The leaf to compute with, unsharded over `dp`: the parameter itself, where that is plain.
    unsharded: Tensor = field(init=False)
    # The specs of `unsharded`, and of the data-parallel shard.
    held: ShardingSpec = field(init=False)
    divided: ShardingSpec = field(init=False)
    # Partial gradients, each still to be summed over a group of `cp` and `tp` ranks.
    terms: dict[Group, Tensor] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.shape = tuple(self.parameter.shape)
        self.dtype = self.parameter.dtype
        self.region = self.regions[self.groups.model.index]
        self.unsharded_shape = (0,) if self.region is None else region_shape(self.region)
        self.size = math.prod(self.unsharded_shape)
        self.strides = [
            math.prod(self.unsharded_shape[d + 1 :]) for d in range(len(self.unsharded_shape))
        ]
        self.largest_size = max(
            math.prod(region_shape(r)) for r in {*self.regions} if r is not None
        )
        self.is_model_sharded = set(self.regions) != {full_region(self.shape)}

    @property
    def is_plain(self) -> bool:
        return self.unsharded is self.parameter

    @property
    def has_gradient(self) -> bool:
        return self.unsharded.grad is not None or bool(self.terms)

    @functools.cached_property
    def local_shard(self) -> Tensor:
        """This rank's elements under `divided`, which the optimizer updates."""
        return self.bucket.shard[self.within_shard]

    @functools.cached_property
    def within_shard(self) -> slice:
        first = self.offset + self.divided.start - self.bucket.shard_start
        count = self.divided.stop - self.divided.start
        return slice(first, first + count) if count else slice(0, 0)

    @functools.cached_property
    def within_bucket(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    def check_form(self) -> None:
        if self.parameter.shape != self.shape or self.parameter.dtype != self.dtype:
            raise IsotrainError(
                f"{self.name!r} has changed its dtype or shape. Do that before prepare."
            )

    def gradient_so_far(self) -> tuple[Tensor, bool]:
        """The unsharded gradient, and whether it has values. A new one lies where it is summed."""
        if (gradient := self.unsharded.grad) is not None:
            return gradient, True
        self.unsharded.grad = gradient = self.bucket.gradient_room(self)
        return gradient, False

    def add_term(self, group: Group, term: Tensor) -> None:
        self.terms[group] = self.terms[group] + term if group in self.terms else term


class Bucket:
    """Parameters laid end to end, so that one collective moves them all, with no copy.

    `full` is what the forward pass reads, and `shard` is this rank's of the true weights. That
    is a view of `full`, unless `full` is `transient` (zero=3) or of lower precision.
    """

    def __init__(self, records: Sequence[ParamRecord], mesh: Mesh, stage: int) -> None:
        self.records = list(records)
        self.groups = groups = records[0].groups
        self.dtype, compute_dtype = records[0].dtype, records[0].compute_dtype
        self.transient = stage == 3 and groups.shards.size > 1
        self.separate = self.transient or compute_dtype != self.dtype
        # Whether every optimizer steps only this rank's shard. Otherwise each decides for itself.
        self.is_divided = self.separate or (stage >= 2 and groups.shards.size > 1)
        self.shards_gradients = self.is_divided and groups.shards.size > 1
        self.rounded_to = records[0].rounded_to if self.transient else None
        self._gathering: Pending = FINISHED

        end = 0
        for record in records:
            record.bucket, record.offset = self, -(-end // ALIGNMENT) * ALIGNMENT
            end = record.offset + record.size
        shard_size = size_of_shard(end, groups.shards.size)
        self.size, self.shard_start = (
            shard_size * groups.shards.size,
            shard_size * groups.shards.index,
        )
        self._shard = slice(self.shard_start, self.shard_start + shard_size)
        make = torch.empty if self.transient else torch.zeros
        self.full = make(self.size, dtype=compute_dtype, device=mesh.device)
        self.shard = self.full[self._shard]
        if self.separate:
            self.shard = torch.zeros(shard_size, dtype=self.dtype, device=mesh.device)
        self._gathered_version = -1
        self._gradients: Tensor | None = None
        self._rounded: Tensor | None = None

        for record in records:
            edges = (index * shard_size - record.offset for index in range(groups.shards.size + 1))
            bounds = tuple(min(max(edge, 0), record.size) for edge in edges)
            place = (mesh, record.shape, groups.model, record.regions)
            record.held = ShardingSpec(
                *place, groups.alone, (0, record.size), groups.everyone.index == 0
            )
            record.divided = record.held
            if groups.shards.size > 1:
                record.divided = ShardingSpec(
                    *place, groups.shards, bounds, groups.replicas.index == 0
                )

    def view(self, record: ParamRecord) -> Tensor:
        """A parameter's view. It has its own version counter, which all-gathers leave alone."""
        unsharded = self.full[record.within_bucket].view(record.unsharded_shape)
        # torch.cond refuses weights that share a storage, which only `reshard` needs them to.
        return unsharded.data if self.transient or not record.size else from_dlpack(unsharded)

    def store(self, record: ParamRecord, value: Tensor) -> None:
        """Keep this rank's shard of a parameter's full value."""
        if record.region is not None and not self.transient:
            self.view(record).copy_(take(value, record.region))
        if self.separate:
            record.local_shard.copy_(record.divided.select(value))

    @property
    def is_stale(self) -> bool:
        return self.separate and version(self.shard) != self._gathered_version

    def all_gather(self) -> None:
        """Start to fill `full` from every rank's shard. Call `wait` before reading it."""
        self.wait()
        self._gathered_version = version(self.shard)
        if not self.size:
            return
        if self.rounded_to is None:
            target, own = self._allocated(), self.shard.to(self.full.dtype)
        else:
            target = self._rounded = self.shard.new_empty(self.size, dtype=self.rounded_to)
            own = target[self._shard].copy_(self.shard)
        self._gathering = self.groups.weights.all_gather(target, own, wait=False)

    def wait(self) -> None:
        self._gathering.wait()
        if self._rounded is not None:
            self._allocated().copy_(self._rounded)
        self._gathering, self._rounded = FINISHED, None

    def reshard(self) -> None:
        self._gathering.wait()
        self._gathering, self._rounded = FINISHED, None
        # Autograd's saved views share this storage, and see the weights again after `all_gather`.
        self.full.untyped_storage().resize_(0)

    def _allocated(self) -> Tensor:
        if not (storage := self.full.untyped_storage()).nbytes():
            storage.resize_(self.full.nbytes)
        return self.full

    def gradient_room(self, record: ParamRecord) -> Tensor:
        """Where a gradient can be written so that `take_gradients` need not copy it."""
        if record.size == self.size or self.full.dtype != self.dtype:
            return self.full.new_empty(record.unsharded_shape)
        if self._gradients is None:
            # What lies between the gradients is summed too, and never read.
            self._gradients = self.shard.new_empty(self.size)
        return self._gradients[record.within_bucket].view(record.unsharded_shape).data

    def take_gradients(self, records: Sequence[ParamRecord]) -> Tensor:
        """Move these parameters' gradients into one flat tensor, laid out like the bucket."""
        gradients = [record.unsharded.grad for record in records]
        flat, self._gradients = self._gradients, None
        for record in records:
            record.unsharded.grad = None
        if (first := gradients[0]) is not None and first.numel() == self.size:
            return first.to(self.dtype).contiguous().view(-1)
        if flat is None:
            flat = self.shard.new_empty(self.size)
        targets, sources = [], []
        for record, gradient in zip(records, gradients, strict=True):
            room = flat.as_strided(record.unsharded_shape, record.strides, record.offset)
            if gradient is None:
                room.zero_()
            elif gradient.data_ptr() != room.data_ptr():
                targets.append(room)
                sources.append(gradient)
        if targets:
            foreach("copy_")(targets, sources)
        return flat


def size_of_shard(elements: int, ranks: int) -> int:
    step = ALIGNMENT if ranks > 1 else 1
    return -(-elements // (ranks * step)) * step


def join_small_blocks(
    blocks: Iterable[list[ParamRecord]], layout: Layout
) -> Iterator[list[ParamRecord]]:
    """Neighbouring blocks share buckets as in DDP, unless the layout works block by block."""
    least = 0 if layout.pp > 1 or (layout.zero or 0) > 1 else LEAST_BYTES
    joined, size = list[ParamRecord](), 0
    for records in blocks:
        joined += records
        size += sum(record.largest_size * record.dtype.itemsize for record in records)
        if size >= least:
            yield joined
            joined, size = [], 0
    yield joined


def group_for_buckets(
    records: Sequence[ParamRecord], device: torch.device
) -> Iterator[list[ParamRecord]]:
    """Small parameters of one kind share a bucket; a large one has its own, reduced in place.

    Sizes are those of the largest shard, so that the ranks of a model have the same buckets.
    """
    limit = _BUCKET_BYTES.get(device.type, _BUCKET_BYTES["cuda"])
    open_groups: dict[object, list[ParamRecord]] = {}
    sizes: Counter[object] = Counter()
    for record in records:
        if record.largest_size * record.dtype.itemsize >= limit // 4:
            yield [record]
            continue
        kind = (
            record.dtype,
            record.compute_dtype,
            record.rounded_to,
            record.parameter.requires_grad,
            record.groups,
            record.stages,
        )
        open_groups.setdefault(kind, []).append(record)
        sizes[kind] += record.largest_size * record.dtype.itemsize
        if sizes[kind] >= limit:
            del sizes[kind]
            yield open_groups.pop(kind)
    yield from open_groups.values()
