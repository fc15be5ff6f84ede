"""Where each parameter lives: as a piece, in a flat bucket that the data ranks divide."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from isotrain.errors import IsotrainError
from isotrain.layout import Layout
from isotrain.runtime.group import FINISHED, Group, Pending
from isotrain.runtime.mesh import DATA_AXES, Mesh
from isotrain.sharding.regions import Region, region_shape, take, whole_region
from isotrain.sharding.spread import Spread
from isotrain.torch_internals import foreach, version

# A bucket's size. Each collective has a fixed cost, which a smaller one would not outweigh.
_BUCKET_BYTES = {"cpu": 16 << 20, "cuda": 32 << 20}
# Smaller blocks share their buckets.
LEAST_BYTES = 2 << 20
# In elements. Matrix kernels want weights on 16-byte boundaries, and NCCL's want shards there.
ALIGNMENT = 8


@dataclass(eq=False)
class Peers:
    """The ranks that hold the same piece: `shards` divide it, and `replicas` repeat that."""

    model: Group
    everyone: Group
    shards: Group
    replicas: Group
    weights: Group
    alone: Group

    @classmethod
    def of(cls, mesh: Mesh, sharded: bool, experts: bool = False) -> Peers:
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
class Slot:
    """One parameter. `regions` gives each model rank's piece of it."""

    name: str
    parameter: nn.Parameter
    peers: Peers
    regions: tuple[Region | None, ...]
    compute_dtype: torch.dtype
    # The pipeline stages that use it.
    stages: tuple[int, ...] = (0,)
    # What modules see in place of a piece that is not the whole parameter.
    present: Callable[[Tensor], Tensor] | None = None
    # The dtype that autocast is expected to round it to, in which zero=3 may gather it.
    rounded_to: torch.dtype | None = None

    index: int = field(init=False)
    bucket: Bucket = field(init=False)
    offset: int = field(init=False)
    # The leaf that the forward pass computes with: the parameter itself, where that is whole.
    piece: Tensor = field(init=False)
    # The piece as it is, and as the data ranks divide it.
    held: Spread = field(init=False)
    divided: Spread = field(init=False)
    # Parts of the piece's gradient, each still to be summed over a group of `cp` and `tp` ranks.
    terms: dict[Group, Tensor] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.shape = tuple(self.parameter.shape)
        self.dtype = self.parameter.dtype
        self.region = self.regions[self.peers.model.index]
        self.piece_shape = (0,) if self.region is None else region_shape(self.region)
        self.size = math.prod(self.piece_shape)
        self.strides = [math.prod(self.piece_shape[d + 1 :]) for d in range(len(self.piece_shape))]
        self.largest_size = max(
            math.prod(region_shape(r)) for r in {*self.regions} if r is not None
        )
        self.is_cut = set(self.regions) != {whole_region(self.shape)}

    @property
    def is_plain(self) -> bool:
        return self.piece is self.parameter

    @property
    def has_gradient(self) -> bool:
        return self.piece.grad is not None or bool(self.terms)

    @functools.cached_property
    def own_weights(self) -> Tensor:
        """This rank's elements under `divided`, which the optimizer updates."""
        return self.bucket.own[self.within_shard]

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
        """The piece's gradient, and whether it has values. A new one lies where it is summed."""
        if (gradient := self.piece.grad) is not None:
            return gradient, True
        self.piece.grad = gradient = self.bucket.gradient_room(self)
        return gradient, False

    def add_term(self, group: Group, term: Tensor) -> None:
        self.terms[group] = self.terms[group] + term if group in self.terms else term


class Bucket:
    """Pieces laid end to end, so that one collective moves them all, with no copy.

    `whole` is what the forward pass reads, and `own` is this rank's shard of the true weights. That
    is a view of `whole`, unless `whole` is `transient` (zero=3) or of lower precision.
    """

    def __init__(self, slots: Sequence[Slot], mesh: Mesh, stage: int) -> None:
        self.slots = list(slots)
        self.peers = peers = slots[0].peers
        self.dtype, compute_dtype = slots[0].dtype, slots[0].compute_dtype
        self.transient = stage == 3 and peers.shards.size > 1
        self.separate = self.transient or compute_dtype != self.dtype
        # Whether every optimizer steps only this rank's shard. Otherwise each decides for itself.
        self.is_divided = self.separate or (stage >= 2 and peers.shards.size > 1)
        self.shards_gradients = self.is_divided and peers.shards.size > 1
        self.rounded_to = slots[0].rounded_to if self.transient else None
        self._gathering: Pending = FINISHED

        end = 0
        for slot in slots:
            slot.bucket, slot.offset = self, -(-end // ALIGNMENT) * ALIGNMENT
            end = slot.offset + slot.size
        shard_size = size_of_shard(end, peers.shards.size)
        self.size, self.shard_start = (
            shard_size * peers.shards.size,
            shard_size * peers.shards.index,
        )
        self._shard = slice(self.shard_start, self.shard_start + shard_size)
        self.whole = torch.zeros(self.size, dtype=compute_dtype, device=mesh.device)
        self.own = self.whole[self._shard]
        if self.separate:
            self.own = torch.zeros(shard_size, dtype=self.dtype, device=mesh.device)
        self._gathered_version = -1
        self._gradients: Tensor | None = None
        self._rounded: Tensor | None = None

        for slot in slots:
            edges = (index * shard_size - slot.offset for index in range(peers.shards.size + 1))
            bounds = tuple(min(max(edge, 0), slot.size) for edge in edges)
            place = (mesh, slot.shape, peers.model, slot.regions)
            slot.held = Spread(*place, peers.alone, (0, slot.size), peers.everyone.index == 0)
            slot.divided = slot.held
            if peers.shards.size > 1:
                slot.divided = Spread(*place, peers.shards, bounds, peers.replicas.index == 0)

    def view(self, slot: Slot) -> Tensor:
        """A slot's piece. It has a version counter of its own, which gathering leaves alone."""
        piece = self.whole[slot.within_bucket].view(slot.piece_shape)
        # torch.cond refuses weights that share a storage, which only `free` needs them to.
        return piece.data if self.transient or not slot.size else from_dlpack(piece)

    def store(self, slot: Slot, value: Tensor) -> None:
        """Keep this rank's part of a parameter's whole value."""
        if slot.region is not None:
            self.view(slot).copy_(take(value, slot.region))
        if self.separate:
            slot.own_weights.copy_(slot.divided.select(value))

    @property
    def is_stale(self) -> bool:
        return self.separate and version(self.own) != self._gathered_version

    def gather(self) -> None:
        """Start to fill `whole` from every rank's shard. Call `wait` before reading it."""
        self.wait()
        self._gathered_version = version(self.own)
        if not self.size:
            return
        if self.rounded_to is None:
            target, own = self._allocated(), self.own.to(self.whole.dtype)
        else:
            target = self._rounded = self.own.new_empty(self.size, dtype=self.rounded_to)
            own = target[self._shard].copy_(self.own)
        self._gathering = self.peers.weights.all_gather(target, own, wait=False)

    def wait(self) -> None:
        self._gathering.wait()
        if self._rounded is not None:
            self._allocated().copy_(self._rounded)
        self._gathering, self._rounded = FINISHED, None

    def free(self) -> None:
        self._gathering.wait()
        self._gathering, self._rounded = FINISHED, None
        # Autograd's saved views share this storage, and see the weights again after `gather`.
        self.whole.untyped_storage().resize_(0)

    def _allocated(self) -> Tensor:
        if not (storage := self.whole.untyped_storage()).nbytes():
            storage.resize_(self.whole.nbytes)
        return self.whole

    def gradient_room(self, slot: Slot) -> Tensor:
        """Where a piece's gradient can be written so that `take_gradients` need not copy it."""
        if slot.size == self.size or self.whole.dtype != self.dtype:
            return self.whole.new_empty(slot.piece_shape)
        if self._gradients is None:
            # What lies between the gradients is summed too, and never read.
            self._gradients = self.own.new_empty(self.size)
        return self._gradients[slot.within_bucket].view(slot.piece_shape).data

    def take_gradients(self, slots: Sequence[Slot]) -> Tensor:
        """Move these pieces' gradients into one flat tensor that is laid out like the bucket."""
        gradients = [slot.piece.grad for slot in slots]
        flat, self._gradients = self._gradients, None
        for slot in slots:
            slot.piece.grad = None
        if (first := gradients[0]) is not None and first.numel() == self.size:
            return first.to(self.dtype).contiguous().view(-1)
        if flat is None:
            flat = self.own.new_empty(self.size)
        targets, sources = [], []
        for slot, gradient in zip(slots, gradients, strict=True):
            room = flat.as_strided(slot.piece_shape, slot.strides, slot.offset)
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


def join_small_blocks(blocks: Iterable[list[Slot]], layout: Layout) -> Iterator[list[Slot]]:
    """Neighbouring blocks share buckets as in DDP, unless the layout works block by block."""
    least = 0 if layout.pp > 1 or (layout.zero or 0) > 1 else LEAST_BYTES
    joined, size = list[Slot](), 0
    for slots in blocks:
        joined += slots
        size += sum(slot.largest_size * slot.dtype.itemsize for slot in slots)
        if size >= least:
            yield joined
            joined, size = [], 0
    yield joined


def group_for_buckets(slots: Sequence[Slot], device: torch.device) -> Iterator[list[Slot]]:
    """Small slots of one kind share a bucket; a large one has its own, and is reduced in place.

    Sizes are those of the largest piece, so that the ranks of a model have the same buckets.
    """
    limit = _BUCKET_BYTES.get(device.type, _BUCKET_BYTES["cuda"])
    open_groups: dict[object, list[Slot]] = {}
    for slot in slots:
        if slot.largest_size * slot.dtype.itemsize >= limit // 4:
            yield [slot]
            continue
        kind = (
            slot.dtype,
            slot.compute_dtype,
            slot.rounded_to,
            slot.parameter.requires_grad,
            slot.peers,
            slot.stages,
        )
        group = open_groups.setdefault(kind, [])
        group.append(slot)
        if sum(member.largest_size for member in group) * slot.dtype.itemsize >= limit:
            yield open_groups.pop(kind)
    yield from open_groups.values()
