"""What a save will write, and which rank writes each piece."""

import copy
import functools
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from isotrain.checkpoint import adapters, pretrained
from isotrain.checkpoint.export import describe_export
from isotrain.checkpoint.parts import held_boxes, is_whole_here, tied_names
from isotrain.checkpoint.run import Registered, Run
from isotrain.errors import InputError, IsotrainError
from isotrain.formats.base import TensorInfo, numbered
from isotrain.formats.native import manifest as stored
from isotrain.formats.native.manifest import Manifest, StoredTensor, of_rank
from isotrain.formats.native.pieces import Part
from isotrain.formats.native.values import encode
from isotrain.formats.raw import as_bytes
from isotrain.sharding.sharded import Sharded
from isotrain.sharding.spec import ShardingSpec
from isotrain.sharding.state import OptimizerState
from isotrain.torch_internals import tree_map_only

# Smaller replicated tensors come from the main process, as they do in get_state_dict.
_SHARED_OUT_BYTES = 2**20
_COPIED_BYTES = 2**16


@dataclass(frozen=True)
class Summary:
    """What the ranks compare before they write."""

    structure: str
    objects: dict[str, str]


def require_same_structure(summaries: list[Summary]) -> None:
    for other, summary in enumerate(summaries):
        if summary.structure != summaries[0].structure:
            raise IsotrainError(
                f"Ranks 0 and {other} have different models, optimizer state or registered "
                "objects, so nothing was saved. Every rank must prepare and register the same."
            )


@dataclass
class Plan:
    """This rank's part of a save. The main process's manifest also has all that is common."""

    manifest: Manifest
    weights: Collection[str]
    parts: list[Part] = field(default_factory=list)

    def take_parts(self) -> list[Part]:
        """Hand them over, so that their memory goes as soon as they are written."""
        parts, self.parts = self.parts, []
        return parts

    def detach(self) -> None:
        """Copy the data to the host, so that training may go on."""
        # One allocation goes back to the system when it is freed; many small ones may not. Nor
        # would pinned memory, which torch caches and rounds up to a power of two.
        sizes = [-(-box.nbytes // 16) * 16 for _, _, box in self.parts]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        copies = []
        for (name, offset, box), room in zip(self.parts, buffer.split(sizes), strict=False):
            place = room[: box.nbytes].view(box.dtype).view(box.shape)
            copies.append((name, offset, place.copy_(box)))
        self.parts = copies


class Capture:
    """The live state of a run under its stored names. It copies no tensor."""

    def __init__(self, run: Run, step: int) -> None:
        self._run, self.step = run, step
        self._tensors: dict[str, Tensor] = {}
        self._values: dict[str, Any] = {}
        self._objects = run.objects()
        self._weights = weights = run.weights()
        self._training = stored.Training(
            step=step,
            models=[self._model(numbered("model", i), w) for i, w in enumerate(weights)],
            optimizers=[
                self._optimizer(numbered("optimizer", i), optimizer)
                for i, optimizer in enumerate(run.optimizers)
            ],
        )
        self._buffers = {id(buffer) for model in run.models for buffer in model.module.buffers()}
        self._of_models = [key for model in self._training.models for key in model.values()]
        for name, parameter in run.loose_parameters(weights):
            self._of_models.append(self._keep(name, parameter))
        self._configs = _config_files(run.models[0].module, weights[0]) if weights else {}
        self._states = {name: entry.object.state_dict() for name, entry in self._objects.items()}

    @functools.cached_property
    def summary(self) -> Summary:
        digests = {name: self._digest(name, state) for name, state in self._states.items()}
        structure = [(name, str(TensorInfo.of(tensor))) for name, tensor in self._tensors.items()]
        text = json.dumps([structure, list(self._values), list(digests)])
        return Summary(xxhash.xxh3_64_hexdigest(text.encode()), digests)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that is the same on the ranks that hold it, or should be."""
        return self._tensors

    def is_buffer(self, name: str) -> bool:
        return id(self._tensors[name]) in self._buffers

    def set_aside(self) -> list[Tensor]:
        """Copy the objects' states, but for large tensors. Returns those, and the models'."""
        shared = [self._tensors[key] for key in dict.fromkeys(self._of_models)]
        seen: list[Tensor] = []
        copies: dict[int, Any] = {}

        def note(place: str, tensor: Tensor) -> str:
            seen.append(tensor)  # Keeps its id from being used again.
            if isinstance(tensor, Sharded) or _dense(place, tensor).nbytes > _COPIED_BYTES:
                shared.append(copies.setdefault(id(tensor), tensor))
            else:
                copies[id(tensor)] = tensor.detach().clone()
            return place

        encode(self._states, "", note)
        self._states = copy.deepcopy(self._states, copies)
        return shared

    def split_tensors(self) -> list[str]:
        """The tensors of which this process holds only a part."""
        return [name for name, tensor in self._tensors.items() if not is_whole_here(tensor)]

    def plan(self, summaries: list[Summary], index: int, of_main: Collection[str]) -> Plan:
        """The plan of the rank `index` among those that gave `summaries`.

        The ranks have different versions of the tensors `of_main`.
        """
        mesh = self._run.mesh
        plan = Plan(Manifest(), {key for key in self._of_models if not self.is_buffer(key)})
        if index == 0:
            for number, model in enumerate(self._run.models):
                if export := describe_export(model.module, self._weights[number]):
                    self._training.exports[number] = export
            plan.manifest = Manifest(
                layout=str(mesh.layout),
                mesh=mesh.sizes,
                tensors={name: _describe(tensor) for name, tensor in self._tensors.items()},
                values=self._values,
                training=self._training,
                side_files=self._configs,
            )
        plan.parts = self._share(index, len(summaries), of_main)
        for name, entry in self._objects.items():
            digests = [summary.objects[name] for summary in summaries]
            self._plan_object(plan, name, entry, digests, index)
        plan.parts.sort(key=lambda part: -part[2].itemsize)  # The order of a data file.
        return plan

    def _share(self, index: int, ranks: int, of_main: Collection[str]) -> list[Part]:
        """Sharded data is written by its owner, and replicated data is dealt out evenly."""
        parts, loads = [], [0] * ranks
        for name, tensor in self._tensors.items():
            for offset, box in held_boxes(tensor):
                if isinstance(tensor, Sharded):
                    ours = ranks == 1 or tensor.spec.owned
                else:
                    is_dealt = tensor.nbytes >= _SHARED_OUT_BYTES and name not in of_main
                    writer = loads.index(min(loads)) if is_dealt else 0
                    loads[writer] += box.nbytes
                    ours = writer == index
                if ours:
                    parts.append((name, offset, box))
        return parts

    def _plan_object(
        self, plan: Plan, name: str, entry: Registered, digests: list[str], index: int
    ) -> None:
        """Each different state of an object is written by the first rank that has it."""
        first = {digest: rank for rank, digest in reversed(list(enumerate(digests)))}
        if index == 0 and (entry.per_rank or len(first) > 1):
            plan.manifest.ranks[name] = [first[digest] for digest in digests]
        if first[digests[index]] != index:
            return
        own, placement = of_rank(name, index), f"rank {index}" if len(first) > 1 else "replicated"

        def keep(place: str, tensor: Tensor) -> str:
            if isinstance(tensor, Sharded):
                return place
            key = own + place.removeprefix(name)
            while key in plan.manifest.tensors:  # The keys 1 and "1" give the same place.
                key += "'"
            tensor = _dense(place, tensor)
            plan.manifest.tensors[key] = _describe(tensor, placement)
            plan.parts += [(key, offset, box) for offset, box in held_boxes(tensor)]
            return key

        plan.manifest.values[own] = encode(self._states[name], name, keep)

    def _digest(self, name: str, state: Any) -> str:
        digest = xxhash.xxh3_128()

        def keep(place: str, tensor: Tensor) -> str:
            if isinstance(tensor, Sharded):
                return self._keep(place, tensor)
            for _, box in held_boxes(_dense(place, tensor)):
                digest.update(as_bytes(box.cpu().resolve_neg().contiguous()))
            return str(TensorInfo.of(tensor))

        digest.update(json.dumps(encode(state, name, keep)).encode())
        return digest.hexdigest()

    def _keep(self, name: str, tensor: Tensor) -> str:
        if name in self._tensors:
            raise InputError(f"Two different tensors would both be saved as {name!r}.")
        self._tensors[name] = _dense(name, tensor)
        return name

    def _model(self, prefix: str, tensors: dict[str, Tensor]) -> dict[str, str]:
        keys: dict[str, str] = {}
        for names in tied_names(tensors):
            keys |= dict.fromkeys(names, self._keep(f"{prefix}.{names[0]}", tensors[names[0]]))
        return {name: keys[name] for name in tensors}

    def _optimizer(self, prefix: str, live: OptimizerState) -> stored.Optimizer:
        optimizer = stored.Optimizer(kind=type(live.optimizer).__name__)
        for number, (group, parameters) in enumerate(
            zip(live.optimizer.param_groups, live.parameters(), strict=True)
        ):
            settings = {
                key: encode(_as_numbers(value), f"{prefix}.groups.{number}.{key}", self._keep)
                for key, value in group.items()
                if key != "params"
            }
            optimizer.groups.append(stored.Group(params=list(parameters), settings=settings))
        for name, slots in sorted(live.state().items()):
            optimizer.state[name] = {slot: f"{prefix}.state.{name}.{slot}" for slot in slots}
            for slot, key in sorted(optimizer.state[name].items()):
                if isinstance(slots[slot], Tensor):
                    self._keep(key, slots[slot])
                else:
                    self._values[key] = encode(slots[slot], key, self._keep)
        return optimizer


def _as_numbers(setting: Any) -> Any:
    """A learning rate that is kept in a tensor is stored as a number, as other formats have it."""
    return tree_map_only(Tensor, lambda t: t.item() if t.ndim == 0 else t, setting)


def _config_files(module: nn.Module, tensors: dict[str, Tensor]) -> dict[str, str]:
    plain = not adapters.has_adapters(module)
    return pretrained.config_files(module, tensors.values()) if plain else {}


def _dense(name: str, tensor: Tensor) -> Tensor:
    if isinstance(tensor, Sharded):
        return tensor
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested or nn.parameter.is_lazy(tensor):
        raise InputError(f"{name} is a meta, lazy, quantized or nested tensor: it cannot be saved.")
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _describe(tensor: Tensor, placement: str = "replicated") -> StoredTensor:
    if isinstance(tensor, Sharded):
        placement = _placement(tensor.spec)
    return StoredTensor.of(TensorInfo.of(tensor), placement)


def _placement(spec: ShardingSpec) -> str:
    regions = set(spec.regions) - {None}
    axes = [axis for axis, cuts in enumerate(zip(*regions, strict=True)) if len(set(cuts)) > 1]
    words = []
    if None in spec.regions:
        holders = len(spec.regions) - spec.regions.count(None)
        words.append(f"on {holders} of {len(spec.regions)} model ranks")
    if axes:
        words.append(f"{len(regions)} parts along axis {' and '.join(map(str, axes))}")
    if spec.shards.size > 1:
        words.append(f"flat over {spec.shards.size} data ranks")
    return ", ".join(words) or "replicated"
