"""Applies rules to a tree, or to a model whose optimizer state then follows its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from isotrain.errors import InputError
from isotrain.formats import reshaping
from isotrain.formats.rules.patterns import Captures, Pattern, fill
from isotrain.formats.rules.schema import INDEX, Rule
from isotrain.formats.training import Optimizer, TrainingState, scalar
from isotrain.formats.tree import Lazy, Tree

_Slot = tuple[int, str]
"""An optimizer's number, and the name of one of its slots."""
_GROUP = "<group>"
_MOST_TENSORS = 2**18


@dataclass
class _Bundle:
    """A tensor, and the optimizer state that must move with it."""

    tensor: Lazy
    moments: dict[_Slot, Lazy] = field(default_factory=dict)
    """These have the tensor's shape."""
    others: dict[_Slot, Any] = field(default_factory=dict)


def apply_to_tree(rules: list[Rule], tree: Tree) -> Tree:
    tensors = tree.tensors
    bundles = _apply_all(rules, {name: _Bundle(lazy) for name, lazy in tensors.items()})
    result = tree.only([name for name in tree.leaves if name not in tensors])
    for name, bundle in bundles.items():
        if name in result.leaves:
            raise InputError(f"The rules give a tensor the name of the value {name!r}.")
        result.leaves[name] = bundle.tensor
        if name in tree.paths:
            result.paths[name] = tree.paths[name]
    return result


def apply_to_training(rules: list[Rule], state: TrainingState) -> None:
    if len(state.models) > 1:
        raise InputError("--rules applies to one model, and this has several. Choose with --model.")
    bundles = {name: _Bundle(lazy) for name, lazy in state.models[0].items()}
    for number, optimizer in enumerate(state.optimizers):
        names = [*optimizer.state, *(n for g in optimizer.param_groups for n in g["params"])]
        if optimizer.by_position or not bundles.keys() >= set(names):
            raise InputError(
                "The optimizer's state cannot follow --rules, because it does not name the "
                "model's parameters. Use --param-order, or --weights-only."
            )
        for index, group in enumerate(optimizer.param_groups):
            for name in group["params"]:
                bundles[name].others[number, _GROUP] = index
        for name, slots in optimizer.state.items():
            bundle = bundles[name]
            for slot, leaf in slots.items():
                fits = isinstance(leaf, Lazy) and leaf.info.shape == bundle.tensor.info.shape
                (bundle.moments if fits and slot != "step" else bundle.others)[number, slot] = leaf

    bundles = _apply_all(rules, bundles)
    state.models = [{name: bundle.tensor for name, bundle in bundles.items()}]
    state.optimizers = [
        Optimizer({}, [_emptied(group) for group in optimizer.param_groups])
        for optimizer in state.optimizers
    ]
    for name, bundle in bundles.items():
        for (number, slot), leaf in (bundle.others | bundle.moments).items():
            if slot == _GROUP:
                state.optimizers[number].param_groups[scalar(leaf)]["params"].append(name)
            else:
                state.optimizers[number].state.setdefault(name, {})[slot] = leaf


def _emptied(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "param_names"} | {"params": []}


def _apply_all(rules: list[Rule], bundles: dict[str, _Bundle]) -> dict[str, _Bundle]:
    before = bundles
    for rule in rules:
        try:
            bundles = _apply(rule, bundles)
        except InputError as error:
            raise InputError(f"The rule for {rule.match[0]!r}: {error}.") from None
    if bundles is before:
        raise InputError(f"No rule matches any tensor. {_examples(bundles)}.")
    return bundles


def _apply(rule: Rule, bundles: dict[str, _Bundle]) -> dict[str, _Bundle]:
    groups = list(_groups(rule, bundles))
    if not groups:
        if rule.optional:
            return bundles
        raise InputError(f"it matches no tensor. {_examples(bundles)}")
    outputs: dict[str, list[tuple[str, _Bundle]]] = {}
    added = 0
    for captures, names in groups:
        outputs |= {name: [] for name in names}
        if rule.drop:
            continue
        try:
            made = _transform(rule, [bundles[name] for name in names])
        except InputError as error:
            raise InputError(f"at {names[0]!r}, {error}") from None
        if (added := added + len(made) - 1) + len(bundles) > _MOST_TENSORS and len(made) > 1:
            raise InputError(f"it would make more than {_MOST_TENSORS} tensors, the limit")
        if rule.unstack is not None:
            new = [fill(rule.to[0], captures | {INDEX: str(i)}) for i in range(len(made))]
        else:
            new = [fill(template, captures) for template in rule.to] or names
        outputs[names[0]] = list(zip(new, made, strict=True))
    result: dict[str, _Bundle] = {}
    for old, untouched in bundles.items():
        for name, bundle in outputs.get(old, [(old, untouched)]):
            if name in result:
                raise InputError(f"it gives two tensors the name {name!r}")
            result[name] = bundle
    return result


def _groups(rule: Rule, bundles: dict[str, _Bundle]) -> Iterator[tuple[Captures, list[str]]]:
    """The inputs of each use of `rule`, in the order that it joins or stacks them."""
    found: dict[tuple[tuple[str, str], ...], dict[str, str]] = {}
    for position, pattern in enumerate(map(Pattern, rule.match)):
        for name, bundle in bundles.items():
            captures = pattern.match(name)
            if captures is not None and rule.ndim in (None, len(bundle.tensor.info.shape)):
                place = str(position) if rule.stack is None else captures.pop(INDEX)
                found.setdefault(tuple(sorted(captures.items())), {})[place] = name
    for key, names in found.items():
        captures, count = dict(key), len(rule.match if rule.stack is None else names)
        for index in range(count):
            if str(index) not in names:
                template = rule.match[index if rule.stack is None else 0]
                missing = fill(template, {INDEX: str(index)} | captures)
                raise InputError(f"there is {next(iter(names.values()))!r} but no {missing!r}")
        yield captures, [names[str(index)] for index in range(count)]


def _transform(rule: Rule, inputs: list[_Bundle]) -> list[_Bundle]:
    first = inputs[0]
    tensors = _operate(rule, [bundle.tensor for bundle in inputs])
    if tensors[0] is first.tensor:
        return [first]
    for (_, slot), leaf in first.others.items():
        if isinstance(leaf, Lazy) and leaf.info.numel != 1:
            raise InputError(f"the optimizer's {slot}, {leaf.info}, cannot follow its weight")
    if any(_outline(bundle) != _outline(first) for bundle in inputs[1:]):
        raise InputError("the parts differ in their optimizer's group, steps or kind of state")
    moments = {slot: _operate(rule, [b.moments[slot] for b in inputs]) for slot in first.moments}
    return [
        _Bundle(tensor, {slot: parts[i] for slot, parts in moments.items()}, first.others)
        for i, tensor in enumerate(tensors)
    ]


def _outline(bundle: _Bundle) -> tuple[set[_Slot], dict[_Slot, Any]]:
    return set(bundle.moments), {slot: scalar(leaf) for slot, leaf in bundle.others.items()}


def _operate(rule: Rule, tensors: list[Lazy]) -> list[Lazy]:
    first = tensors[0]
    if rule.transpose is True:
        axes = list(range(len(first.info.shape)))
        return [reshaping.transpose(first, [*axes[:-2], -1, -2])]
    if rule.transpose is not False:
        return [reshaping.transpose(first, rule.transpose)]
    if rule.reshape is not None:
        return [reshaping.reshape(first, rule.reshape)]
    if rule.split is not None:
        return reshaping.split(first, rule.split, rule.sizes or len(rule.to))
    if rule.unstack is not None:
        return reshaping.unstack(first, rule.unstack)
    if rule.join is not None:
        return [reshaping.join(tensors, rule.join)]
    if rule.stack is not None:
        return [reshaping.stack(tensors, rule.stack)]
    return tensors


def _examples(bundles: dict[str, _Bundle]) -> str:
    return f"The names at that point are like {', '.join(list(bundles)[:3])}"
