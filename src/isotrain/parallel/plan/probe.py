"""Run a weightless copy of a model on a few dummy tokens, to see what feeds what."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
import random
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.parallel.plan.dataflow import Dataflow
from isotrain.parallel.plan.families import Family
from isotrain.parallel.plan.layers import expert_stacks, kinds_of_block, output_dim
from isotrain.torch_internals import without_modes

_ROWS, _TOKENS = 2, 4
_LARGEST_COPIED_BUFFER = 1 << 20
_Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Findings:
    families: list[Family] = field(default_factory=list)
    # The tables that token ids index.
    embeddings: list[str] = field(default_factory=list)


def probe(model: nn.Module) -> Findings:
    """Probe the whole model if an input for it can be guessed, else its blocks or their parts."""
    python_state = random.getstate()
    with (
        without_modes(),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
        torch.device("cpu"),
    ):
        findings = _PlanProbe(_stand_in(model, {})).run()
    random.setstate(python_state)
    return findings


class _PlanProbe:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.findings = Findings()
        self.kinds = kinds_of_block(model)
        self.names = {id(weight): name for name, weight in model.named_parameters()}
        # Only the first block of each kind is followed.
        firsts = {id(weight) for kind in self.kinds for weight in kind[0].parameters()}
        later = {id(weight) for kind in self.kinds for b in kind[1:] for weight in b.parameters()}
        skipped = later - firsts
        self.followed = {key: name for key, name in self.names.items() if key not in skipped}
        self.flow = Dataflow(self.followed)
        self.finished: set[nn.Module] = set()

    def run(self) -> Findings:
        for block in itertools.chain(*self.kinds):
            block.register_forward_pre_hook(self._enter, with_kwargs=True)
            block.register_forward_hook(self._leave)
            # Experts run kernels that need their real weights. They keep their input's shape.
            for module in filter(expert_stacks, block.modules()):
                module.forward = lambda tokens, *args, **kwargs: tokens.new_zeros(tokens.shape)
        if self._attempt(self.model, _model_inputs(self.model)):
            missed = [kind[0] for kind in self.kinds if kind[0] not in self.finished]
        else:
            missed = [kind[0] for kind in self.kinds] or list(self.model.children())
        for module in missed:
            self._descend(module)
        for kind in self.kinds:
            self._repeat(kind)
        return self.findings

    def _descend(self, module: nn.Module) -> None:
        layers = sum(output_dim(part) is not None for part in module.modules())
        if layers > 1 and not self._attempt(module, _hidden_inputs(module)):
            for child in module.children():
                self._descend(child)

    def _attempt(self, module: nn.Module, candidates: Iterator[_Inputs]) -> bool:
        for args, kwargs in candidates:
            self.flow, self.finished = Dataflow(self.followed), set()
            try:
                with self.flow:
                    output = module(*args, **kwargs)
            except Exception:  # A guess at the input may fail in any way.
                continue
            self._leave(module, args, output)
            self.findings.families += self.flow.features.families()
            self.findings.embeddings += self.flow.embeddings
            return True
        return False

    def _enter(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        self.flow.escape((args, kwargs))

    def _leave(self, block: nn.Module, args: Any, output: Any) -> None:
        self.finished.add(block)
        # What follows the hidden states, such as attention weights, is seldom used.
        self.flow.escape(output[0] if isinstance(output, tuple) and output else output)

    def _repeat(self, kind: list[nn.Module]) -> None:
        first, *others = ([self.names[id(w)] for w in block.parameters()] for block in kind)
        inside = [f for f in self.findings.families if f.entries.keys() <= set(first)]
        for family, names in itertools.product(inside, others):
            renamed = dict(zip(first, names, strict=True))
            entries = {renamed[name]: entry for name, entry in family.entries.items()}
            self.findings.families.append(dataclasses.replace(family, entries=entries))


def _stand_in(module: nn.Module, made: dict[int, Any]) -> Any:
    """A copy in evaluation mode, without hooks, whose every weight is one element of memory."""

    def replace(tensor: Tensor | None, is_weight: bool) -> Tensor | None:
        if tensor is not None and id(tensor) not in made:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            if is_weight or tensor.is_meta or tensor.numel() > _LARGEST_COPIED_BUFFER:
                made[id(tensor)] = torch.zeros((), dtype=dtype).expand(tensor.shape)
            else:
                made[id(tensor)] = tensor.to("cpu", dtype, copy=True)
        return None if tensor is None else made[id(tensor)]

    if id(module) in made:
        return made[id(module)]
    twin = made[id(module)] = object.__new__(type(module))
    state: dict[str, Any] = {
        key: copy.copy(value) if isinstance(value, list | dict | set) else value
        for key, value in vars(module).items()
        if key not in ("forward", "_compiled_call_impl")
    }
    vars(twin).update(state | vars(nn.Module()), training=False)
    vars(twin).update(
        _parameters={key: replace(value, True) for key, value in state["_parameters"].items()},
        _buffers={key: replace(value, False) for key, value in state["_buffers"].items()},
        _modules={
            key: None if child is None else _stand_in(child, made)
            for key, child in state["_modules"].items()
        },
    )
    return twin


def _model_inputs(model: nn.Module) -> Iterator[_Inputs]:
    if not any(isinstance(module, nn.Embedding) for module in model.modules()):
        yield from _hidden_inputs(model)
        return
    ids = torch.ones(_ROWS, _TOKENS, dtype=torch.int64)
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        yield (), {"input_ids": ids, "decoder_input_ids": ids}
    yield from _completed(model, ids, [None, ids])


def _hidden_inputs(module: nn.Module) -> Iterator[_Inputs]:
    sizes = (
        dict(layer.named_parameters())["weight"].size(1 - dim)
        for layer in module.modules()
        if (dim := output_dim(layer)) is not None
    )
    widths = list(dict.fromkeys(sizes))[:3]
    shapes = [(_TOKENS, width) for width in widths] + [(width,) for width in widths]
    for shape in [*shapes, *itertools.permutations(widths, 2)]:
        hidden = torch.zeros(_ROWS, *shape)
        yield from _completed(module, hidden, [None, torch.zeros(()), hidden])


def _completed(module: nn.Module, first: Tensor, fillers: list[Any]) -> Iterator[_Inputs]:
    """Calls that begin with `first`, with each of `fillers` for the other required arguments."""
    parameters: Mapping[str, inspect.Parameter] = inspect.signature(module.forward).parameters
    required = sum(
        p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values()
    )
    for filler in fillers if required > 1 else fillers[:1]:
        yield (first, *[filler] * (required - 1)), {}
