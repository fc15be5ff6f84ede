"""Follow each output feature of each linear layer through a forward pass."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.parallel.plan.families import Features, Labels, Layer
from isotrain.sharding.wrapper import Function, is_pointwise, operation_name
from isotrain.torch_internals import tree_leaves, tree_map_only


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_REARRANGE = _names("""view reshape flatten unflatten squeeze unsqueeze transpose permute t T mT
    swapaxes movedim expand expand_as view_as reshape_as repeat repeat_interleave getitem narrow
    select split chunk split_with_sizes tensor_split unbind cat concat concatenate stack""")
_CASTS = _names("to type type_as float double half bfloat16 contiguous detach data")
_ELEMENTWISE = _CASTS | _names("""dropout layer_norm rms_norm normalize gelu silu mish relu6 elu
    leaky_relu selu celu softplus softsign hardtanh hardswish hardsigmoid rsub masked_fill""")
# These give a result that has no features, and leave the operand free to be split.
_SUMMARIES = _names("""sum mean var std amax amin max min logsumexp new new_empty new_zeros new_ones
    new_full new_tensor zeros_like ones_like empty_like full_like""")


class Dataflow(TorchFunctionMode):
    """Gives tensors a twin that holds, for each element, the label of its feature, or -1.

    Products with weights are not computed: they give zeros.
    """

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self.features = Features()
        # The tables that were indexed by the probe's token ids, which are all ones.
        self.embeddings: list[str] = []
        # Weights by id: the name, and whether this tensor is its transpose.
        self._weights = {key: (name, False) for key, name in names.items()}
        self._labels: dict[int, Tensor] = {}
        self._alive: list[Tensor] = []

    def escape(self, value: Any) -> None:
        """These tensors leave a block, or meet an operation that needs all of their features."""
        for leaf in tree_leaves(value):
            if (labels := self._labels.pop(id(leaf), None)) is not None:
                found = _compact(labels)[0]
                self.features.escaped.append(found[found >= 0])

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name == "linear":
            return self._linear(*args, **kwargs)
        if name in ("addmm", "matmul", "mm") and id(args[-1]) in self._weights:
            bias = args[0] if name == "addmm" else None
            return self._linear(args[-2], self._transposed(args[-1]), bias)
        if name == "multi_head_attention_forward":
            self.escape(args)
            return torch.zeros_like(args[0]), None
        if name == "embedding" and id(args[1]) in self._weights and bool((args[0] == 1).all()):
            self.embeddings.append(self._weights[id(args[1])][0])
        if args and id(args[0]) in self._weights:
            if name in ("t", "T", "mT", "transpose") and args[0].ndim == 2:
                return self._transposed(args[0])
            if name in _CASTS and len(args) + len(kwargs) > (name == "type"):
                return args[0]

        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        tracked = any(id(tensor) in self._labels for tensor in tensors)
        if tracked and (outputs or name.endswith("_")) and name not in _SUMMARIES:
            self._follow(name, func, args, kwargs, tensors, outputs)
        return result

    def _follow(
        self,
        name: str,
        func: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        if name in _REARRANGE and all(t.is_floating_point() or t.is_complex() for t in tensors):
            args, kwargs = tree_map_only(Tensor, self._twin, (args, kwargs))
            moved = args[0].reshape(outputs[0].shape) if "view" in name else func(*args, **kwargs)
            for output, labels in zip(outputs, tree_leaves(moved), strict=True):
                self._set(output, labels)
        elif name.removesuffix("_") in _ELEMENTWISE or is_pointwise(name):
            self._combine(outputs[0], tensors[:1] if name in _CASTS else tensors)
        elif name in ("view_as_complex", "view_as_real"):
            labels = self._twin(tensors[0])
            to_real = name == "view_as_real"
            self._set(
                outputs[0], labels[..., None] if to_real else self._fuse(labels, [-1])[..., 0]
            )
        elif name in ("softmax", "log_softmax") and (len(args) > 1 or "dim" in kwargs):
            dim = args[1] if len(args) > 1 else kwargs["dim"]
            self._set(outputs[0], self._fuse(self._twin(tensors[0]), [dim or 0]))
        elif name == "scaled_dot_product_attention":
            self._attend(outputs[0], *map(self._twin, tensors[:3]))
        elif name in ("matmul", "bmm", "baddbmm") and min(t.ndim for t in tensors[-2:]) > 2:
            pair = [kwargs["batch1"], kwargs["batch2"]] if "batch1" in kwargs else tensors[-2:]
            self._attend(outputs[0], *map(self._twin, pair))
        elif name == "einsum" and len(tensors) == 2:
            self._einsum(args[0], tensors, outputs[0])
        else:
            self.escape(tensors)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if input.size(-1) != weight.size(-1):
            raise ValueError("The probe's input does not fit.")
        result = input.new_zeros((*input.shape[:-1], *weight.shape[:-1]))
        if id(weight) not in self._weights or weight.ndim != 2:
            self.escape([input, weight])
            return result
        name, transposed = self._weights[id(weight)]
        shape = tuple(weight.shape[::-1] if transposed else weight.shape)
        labels = self._twin(input).reshape(-1, input.size(-1))
        if labels.numel() and bool((labels >= 0).all()):
            reader = Layer(shape, int(not transposed), labels[0].numpy().astype(np.int64))
            first = self.features.readers.setdefault(name, reader).labels
            self.features.ties.append(_pairs(labels, torch.from_numpy(first)))
        else:
            self.escape(input)
        bias_name = self._weights.get(id(bias), (None,))[0]
        made = self.features.made_by(name, shape, int(transposed), bias_name)
        self._set(result, torch.from_numpy(made))
        return result

    def _attend(self, result: Tensor, query: Tensor, *others: Tensor) -> None:
        """Each matrix of `query` meets one of each of the others', as a head does."""
        heads = self._fuse(query, [-2, -1])
        for other in others:
            served = self._fuse(other, [-2, -1])
            if served.ndim == heads.ndim > 2 and 1 < served.size(-3) < heads.size(-3):
                served = served.repeat_interleave(heads.size(-3) // served.size(-3), -3)
            self.features.lookups.append(_pairs(heads, served))
            heads = heads.where(heads >= 0, served)
        self._set(result, heads)

    def _einsum(self, equation: Any, tensors: list[Tensor], result: Tensor) -> None:
        match = re.fullmatch(r"(\w+),(\w+)->(\w+)", str(equation).replace(" ", ""))
        if match is None:
            return self.escape(tensors)
        shared = [letter for letter in match[3] if letter in match[1] and letter in match[2]]
        matrices = []
        for letters, tensor in zip(match.groups(), tensors, strict=False):
            front = self._twin(tensor).movedim(
                [letters.index(letter) for letter in shared], list(range(len(shared)))
            )
            matrices.append(front.reshape(*front.shape[: len(shared)], -1, 1))
        self._attend(matrices[0], *matrices)
        heads = self._labels[id(matrices[0])][..., 0, 0]
        sizes = iter(heads.shape)
        return self._set(
            result, heads.reshape([next(sizes) if c in shared else 1 for c in match[3]])
        )

    def _combine(self, result: Tensor, operands: Sequence[Tensor]) -> None:
        twins = [self._labels[id(tensor)] for tensor in operands if id(tensor) in self._labels]
        for other in twins[1:]:
            self.features.ties.append(_pairs(twins[0], other))
            twins[0] = torch.maximum(twins[0], other)
        if twins:
            self._set(result, twins[0])

    def _fuse(self, labels: Tensor, dims: list[int]) -> Tensor:
        """Tie the features along `dims`, and give a label that stands for them."""
        highest = labels.amax(dims, keepdim=True)
        self.features.ties.append(_pairs(labels, highest))
        return highest

    def _transposed(self, weight: Tensor) -> Tensor:
        name, transposed = self._weights[id(weight)]
        self._alive.append(flipped := weight.t())
        self._weights[id(flipped)] = name, not transposed
        return flipped

    def _twin(self, tensor: Tensor) -> Tensor:
        known = self._labels.get(id(tensor))
        return torch.tensor(-1).expand(tensor.shape) if known is None else known

    def _set(self, tensor: Tensor, labels: Tensor) -> None:
        self._alive.append(tensor)
        self._labels[id(tensor)] = labels.expand(tensor.shape)


def _compact(*twins: Tensor) -> Labels:
    """The labels side by side, without the dimensions along which all are only repeated."""
    aligned = torch.broadcast_tensors(*twins)
    index = tuple(
        slice(None if any(twin.stride(dim) for twin in aligned) else 1)
        for dim in range(aligned[0].ndim)
    )
    return np.stack([twin[index].reshape(-1).numpy() for twin in aligned])


def _pairs(first: Tensor, second: Tensor) -> Labels:
    """The distinct pairs of labels that meet."""
    pairs = _compact(first, second)
    pairs = pairs[:, (pairs >= 0).all(0) & (pairs[0] != pairs[1])]
    codes = np.unique(pairs[0] << 32 | pairs[1])
    return np.stack([codes >> 32, codes & 0xFFFFFFFF])
