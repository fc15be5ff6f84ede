"""Each rule's signature, checked against what PyTorch computes.

A label claims that `f(x[index]) == f(x)[index]` along its dimensions. With an index that repeats
one entry and drops another, that fails for anything that mixes entries or looks at their positions.
"""

import contextlib
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from isotrain.batch.propagation import signature_of
from isotrain.batch.rules import RULES, Call, rule_for
from isotrain.batch.rules.signature import pointwise
from isotrain.nn.functional import batch_mean, route_tokens
from isotrain.pytree import tensors_in
from isotrain.sharding.wrapper import operation_name
from tests.rows import programs

# Calls that random arguments seldom hit.
EXAMPLES = """F.conv1d(h, w[:, :2, None]); F.max_pool1d(h, 2); F.layer_norm(h, [3]);
F.pad(h, [1, 0]); F.scaled_dot_product_attention(h, x, x);
F.pixel_unshuffle(h[:, None, :, :2], 2); F.group_norm(h, 1); F.fold(h, [2, 3], [2, 1]);
F.bilinear(z, z, w[None] * w); F.batch_norm(z, v, v.abs()); h.det();
F.cosine_embedding_loss(z, x[:, 0], y * 0 + 1, reduction='none'); torch.addmm(v, z, w);
(h @ h.mT).det(); F.affine_grid(h, [len(h), 1, 2, 2], False);
F.ctc_loss(h.transpose(0, 1), y[:, None] * 0 + 1, y * 0 + 2, y * 0 + 1, reduction='none');
nn.GRU(3, 2).double()(h); nn.GRUCell(3, 2).double()(z);
nn.MultiheadAttention(3, 1).double()(h, h, h); h.unfold(2, 2, 1); h.movedim(0, 2);
h.permute(2, 0, 1); h.index_add(2, y[:2], h[..., :2]); z.scatter(1, y[:, None], 1.0);
torch.bincount(y, None, 4); torch.outer(z[:, 0], v); torch.cdist(z, w); batch_mean(z); h.flip(2);
route_tokens(lambda tokens, gates, _: tokens * gates.sum(0)[:, None], z, z.T, None);
torch.view_as_complex(h[..., :2].clone()); F.normalize(z); h.tensor_split(2, 1); h.roll(1, 1);
h.quantile(0.5, 1); h.sort(); h.fliplr(); h.count_nonzero(1, 0);
h.diagonal(0, 1, 2)"""


class Checking(TorchFunctionMode):
    def __init__(self, rules=rule_for):
        super().__init__()
        self.rules, self.checked, self.wrong = rules, set(), []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation_name(func)
        given, state = (
            tree_map_only(torch.Tensor, torch.clone, (args, kwargs)),
            torch.get_rng_state(),
        )
        result = func(*args, **kwargs)
        call = Call(name.removesuffix("_"), *given, knows_sizes=True)
        signature = signature_of(rule := self.rules(func), call)
        if signature is not None and state.equal(torch.get_rng_state()):
            results = tensors_in([args[0] if name == "setitem_" else result])
            for label in {label for _, labels in signature.operands for label in labels} - {None}:
                holds = self.holds(func, call, signature, label, results)
                self.checked |= set() if holds is None else {rule.__code__}
                self.wrong += (
                    [(name, (label, tree_map_only(torch.Tensor, torch.Tensor.size, given)))]
                    if holds is False
                    else []
                )
        return result

    def holds(self, func, call, signature, label, results):
        """None if this call cannot show it."""
        dims = {id(x): labels.index(label) for x, labels in signature.operands if label in labels}
        long = [x for x, _ in signature.operands if id(x) in dims and x.ndim > dims[id(x)]]
        lengths = {x.size(dims[id(x)]) for x in long} - {0, 1}
        if len(lengths) != 1 or len({id(x) for x, _ in signature.operands}) < len(
            signature.operands
        ):
            return None
        # A sum stays the same in another order.
        is_summed, order = label in signature.summed, torch.arange(length := lengths.pop())
        index = order.roll(1) if is_summed else order.clamp(min=1)

        def indexed(x):
            is_long = any(x is each for each in long) and x.size(dims[id(x)]) == length
            return x.index_select(dims[id(x)], index) if is_long else x.clone()

        args, kwargs = tree_map_only(torch.Tensor, indexed, (call.args, call.kwargs))
        again = func(*args, **kwargs)
        others = tensors_in([args[0] if call.name == "setitem" else again])
        verdicts = []
        for number, (before, after) in enumerate(zip(results, others, strict=True)):
            labels = signature.results
            labels = labels[number] if isinstance(labels, list) else labels
            labels = [x for x in labels if x is not None] if before.ndim < len(labels) else labels
            if not is_summed:
                if label not in labels or before.size(dim := labels.index(label)) != length:
                    # The length changes, which the random programs check.
                    continue
                before = before.index_select(dim, index)
            verdicts.append(
                before.shape == after.shape and before.allclose(after, atol=1e-6, equal_nan=True)
            )
        return all(verdicts) if verdicts else None


def checked(expressions, **options):
    with torch.no_grad():
        names = programs.variables(programs.Model(), programs.batch(5))
    names |= {"nn": nn, "batch_mean": batch_mean, "route_tokens": route_tokens}
    mode = Checking(**options)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for expression in expressions:
            copies = {key: x.clone() if torch.is_tensor(x) else x for key, x in names.items()}
            with contextlib.suppress(Exception), mode:
                eval(expression, copies)
    return mode


@pytest.mark.quick
def test_every_rule_holds():
    choose, expressions = random.Random(0), programs.listed(EXAMPLES)
    for name in programs.operators():
        if not name.endswith("_") and rule_for(eval(name, {"torch": torch, "F": F})):
            expressions += [f"{name}({each})" for each in programs.listed(programs.ARGUMENTS)]
    expressions += programs.listed(programs.COMMON) * 20
    mode = checked(programs.filled(each, [*"xymhzh"], choose) for each in expressions)
    assert not mode.wrong, dict(mode.wrong)
    unchecked = {name for name, rule in RULES.items() if rule.__code__ not in mode.checked}
    # These two need their operands' row states, and so are left to the random programs.
    assert unchecked == {"masked_select", "masked_scatter"}


@pytest.mark.parametrize("expression", ["z.softmax(0)", "z.cumsum(0)", "z.tril()", "z.flip(0)"])
def test_a_wrong_rule_is_found(expression):
    assert checked([expression], rules=lambda _: pointwise).wrong
