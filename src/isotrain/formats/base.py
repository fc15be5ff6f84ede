"""The one reader and the one writer interface that every checkpoint format implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch

from isotrain.errors import InputError, suggest
from isotrain.formats.boxes import Box, Offset, box_at, box_shape, full_box

KeyPath = tuple[str | int, ...]
"""The way from a tree's root to a leaf. An integer is a place in a list."""

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


class CheckpointError(InputError):
    """A file is missing, damaged or not what it claims to be."""

    def __init__(self, file: Path | str, problem: str) -> None:
        super().__init__(file, problem)
        self.file = file
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.file}: {self.problem}"


class NoCheckpoint(CheckpointError):
    """The path holds no checkpoint at all, as opposed to a damaged one."""


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorInfo":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True)
class OptimizerState:
    """An optimizer's `state_dict`, keyed by parameter name."""

    state: dict[str, dict[str, str]]
    """Parameter name -> slot (`exp_avg`, `step`) -> a key of `Contents.tensors` or `.values`."""
    param_groups: list[dict[str, Any]] = field(default_factory=list)
    """As in torch, with names under `params`. Empty if the format stores no settings."""
    by_position: bool = False
    """The names are unknown: "0", "1", ... count through the groups, as in torch."""


@dataclass(frozen=True)
class Export:
    """What `save_model` would write of a model, as recorded by the run that had the model."""

    files: dict[str, str]
    tensors: dict[str, Any] | None
    """Published name -> its making, as `formats.published` reads it. None if that takes code."""


@dataclass(frozen=True)
class Training:
    """Which tensors of a training checkpoint are weights, and which optimizer state."""

    models: list[dict[str, str]]
    """For each model, its `state_dict` name -> a key of `Contents.tensors`."""
    optimizers: list[OptimizerState] = field(default_factory=list)
    step: int | None = None
    exports: dict[int, Export] = field(default_factory=dict)
    """By number, for the models of transformers, diffusers and peft."""


@dataclass(frozen=True)
class Contents:
    """Everything about a checkpoint but its tensors' data."""

    tensors: dict[str, TensorInfo]
    values: dict[str, Any] = field(default_factory=dict)
    """Leaves that are not tensors: None, numbers, strings, and lists or dicts of them."""
    paths: dict[str, KeyPath] = field(default_factory=dict)
    """Each leaf's place in the tree, where the format records one."""
    files: dict[str, Path | bytes] = field(default_factory=dict)
    """Files that travel with the weights, such as `config.json` and the tokenizer."""
    training: Training | None = None


@dataclass(frozen=True)
class Entry:
    name: str
    info: TensorInfo | None
    nbytes: int
    placement: str | None = None


class Reader(ABC):
    """An open checkpoint. Opening reads indexes and headers, never tensor data."""

    format: ClassVar[str]

    def __init__(self, path: Path, contents: Contents) -> None:
        self.path = path
        self.contents = contents
        self.notes: list[str] = []  # What the checkpoint holds that `contents` leaves out.

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        return self.contents.tensors

    def read(self, name: str, box: Box | None = None) -> torch.Tensor:
        """A contiguous CPU tensor: all of `name`, or only `box` of it.

        It may be a private mapping of the file: safe to change, but to be copied if kept.
        """
        info = self.tensors.get(name)
        if info is None:
            hint = suggest(name, self.tensors) if self.tensors else ""
            raise CheckpointError(self.path, f"has no tensor {name!r}. {hint[:300]}")
        box = full_box(info.shape, box)
        if 0 in box_shape(box):
            return torch.empty(box_shape(box), dtype=info.dtype)
        return self._read(name, box).contiguous()

    def read_into(self, name: str, offset: Offset, target: torch.Tensor, /) -> None:
        """Fills `target` with the box of `name` at `offset`."""
        target.copy_(self.read(name, box_at(offset, target.shape)))

    @abstractmethod
    def _read(self, name: str, box: Box) -> torch.Tensor:
        """`box` is not empty and has an in-range start and stop for every axis."""

    def weights(self, model: int = 0) -> "Reader":
        """A training checkpoint's model under its `state_dict` names; any other tree whole."""
        training = self.contents.training
        if training is None:
            return self
        if not 0 <= model < len(training.models):
            raise CheckpointError(
                self.path, f"holds {len(training.models)} model(s), so none has number {model}."
            )
        names = training.models[model]
        tensors = {name: self.tensors[stored] for name, stored in names.items()}
        contents = Contents(tensors, files=self.contents.files)
        return View(self.path, contents, lambda name, box: self.read(names[name], box))

    def check(self) -> list[str]:
        """Every problem found by reading all data, each naming its file. Empty if whole."""
        problems: dict[str, None] = {}
        for name in self.tensors:
            try:
                self.read(name)
            except CheckpointError as error:
                problems[str(error)] = None
        return list(problems)

    def details(self) -> dict[str, Any]:
        """Facts that only this format has, as JSON, for `ckpt inspect`."""
        return {}

    def placement(self, name: str) -> str | None:
        """How `name` lay on the devices that saved it, if that is recorded."""
        return None

    def listing(self) -> list[Entry]:
        """The tensors as they are stored, for `ckpt inspect`."""
        return [
            Entry(name, info, info.nbytes, self.placement(name))
            for name, info in self.tensors.items()
        ]


class View(Reader):
    """Tensors that are computed, when read, from those of another checkpoint."""

    format = "view"

    def __init__(
        self, path: Path, contents: Contents, read: Callable[[str, Box], torch.Tensor]
    ) -> None:
        super().__init__(path, contents)
        self._compute = read

    def _read(self, name: str, box: Box) -> torch.Tensor:
        return self._compute(name, box)


class Writer(ABC):
    """Fills an existing folder: `write` each tensor in `order`, then `finish`.

    A writer keeps no tensor. Making the folder appear atomically is the job of `staged_folder`.
    """

    def __init__(self, folder: Path, contents: Contents, order: list[str] | None = None) -> None:
        self.folder = folder
        self.contents = contents
        self.order = order or list(contents.tensors)
        self.sent: list[Path] = []  # The files that go straight to a store.
        self._expected = ((name, contents.tensors[name]) for name in self.order)

    def write(self, name: str, tensor: torch.Tensor) -> None:
        expected, found = next(self._expected, None), (name, TensorInfo.of(tensor))
        if expected != found:
            raise ValueError(f"The next tensor to write is {expected}, not {found}.")
        self._write(name, tensor.detach().cpu().contiguous())

    def finish(self) -> None:
        if missing := next(self._expected, None):
            raise ValueError(f"{missing[0]!r} was never written.")
        self._finish()

    @abstractmethod
    def _write(self, name: str, tensor: torch.Tensor) -> None:
        """`tensor` is contiguous and on the CPU."""

    @abstractmethod
    def _finish(self) -> None:
        """Writes the indexes."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def numbered(word: str, number: int) -> str:
    """The name of the first, second... thing of its kind: `model`, `model_1`."""
    return f"{word}_{number}" if number else word
