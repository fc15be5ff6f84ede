"""Rules for matrix products, layers and losses."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch import Tensor

from isotrain.batch.rules.signature import (
    Call,
    Labels,
    Operand,
    Signature,
    all_but,
    broadcast,
    dims_of,
)
from isotrain.batch.states import state_of


def _product(left: Tensor, right: Tensor) -> Signature:
    batch = range(max(left.ndim, right.ndim, 2) - 2)
    rows, columns = ("m",) * (left.ndim > 1), ("n",) * (right.ndim > 1)
    operands = broadcast([left], (*batch, *rows, "k")) + broadcast([right], (*batch, "k", *columns))
    return Signature(operands, (*batch, *rows, *columns), summed=("k",))


def matmul(call: Call) -> Signature:
    left, right = call.x, call.get(1, "other", "mat2", "vec", "tensor")
    return _product(right, left) if call.name == "rmatmul" else _product(left, right)


def added_product(call: Call) -> Signature:
    """`addmm` and its kind. A sum over rows would count the first operand once for each rank."""
    product = _product(call.get(1, "mat1", "batch1", "mat"), call.get(2, "mat2", "batch2", "vec"))
    return Signature([*product.operands, *broadcast([call.x], product.results)], product.results)


def linear(call: Call) -> Signature:
    x, weight, bias = call.x, call.get(1, "weight"), call.get(2, "bias")
    results = (*range(x.ndim - 1), *("n",) * (weight.ndim > 1))
    operands = [(x, (*range(x.ndim - 1), "k")), *broadcast([weight], ("n", "k"))]
    return Signature([*operands, *broadcast([bias] if bias is not None else [], results)], results)


def outer(call: Call) -> Signature:
    return Signature([(x, (side,)) for side, x in enumerate(call.tensors())], (0, 1))


def distances(call: Call) -> Signature:
    first, second = call.tensors()
    batch = range(max(first.ndim, second.ndim) - 2)
    operands = broadcast([first], (*batch, "m", None)) + broadcast([second], (*batch, "n", None))
    return Signature(operands, (*batch, "m", "n"))


def compared(call: Call) -> Signature:
    """Two tensors that are broadcast, and then reduced along one dimension."""
    tensors = call.tensors()
    ndim = max(x.ndim for x in tensors)
    dim = (
        call.get(2, "dim", default=1)
        if call.name == "cosine_similarity"
        else call.kwargs.get("dim", -1)
    )
    labels = all_but(dims_of(dim, ndim), ndim)
    return Signature(broadcast(tensors, labels), labels)


def einsum(call: Call) -> Signature:
    equation, *tensors = call.args
    tensors = [*tensors[0]] if isinstance(tensors[0], list | tuple) else tensors
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = inputs.split(",")
    if not arrow:
        once = sorted(name for name in inputs if name.isalpha() and inputs.count(name) == 1)
        output = "." + "".join(once)
    spare = [x.ndim - len(term.replace(".", "")) for x, term in zip(tensors, terms, strict=True)]

    def labels(term: str, count: int) -> Labels:
        before, dots, after = term.partition(".")
        names = (*before, *range(-count * bool(dots), 0), *after)
        # A name that is given twice takes a diagonal.
        return tuple(name if names.count(name) == 1 else None for name in names)

    operands = [(x, labels(term, n)) for x, term, n in zip(tensors, terms, spare, strict=True)]
    results = labels(output, max(spare))
    used: set[Hashable] = {label for _, some in operands for label in some}
    return Signature(operands, results, summed=used - {*results, None})


def convolution(call: Call) -> Signature | None:
    is_batched = call.x.ndim == call.get(1, "weight").ndim
    return Signature([(call.x, (0,))], (0,)) if is_batched else None


def pad(call: Call) -> Signature:
    amounts, ndim = call.get(1, "pad"), call.x.ndim
    labels = all_but({ndim - 1 - place // 2 for place, n in enumerate(amounts) if n}, ndim)
    return Signature([(call.x, labels)], labels)


def batch_norm(call: Call) -> Signature | None:
    """With running statistics. In training, `F.batch_norm` gets the global batch's instead."""
    training = call.get(5, "training")
    labels = all_but([1], call.x.ndim)
    return None if training else Signature([(call.x, labels)], labels)


def recurrent(call: Call) -> Signature | None:
    """Hidden states have their rows second, wherever the input and the output have theirs."""
    x, hidden, *_, batch_first = call.args
    if x.ndim != 3:
        return None
    labels, of_hidden = (0, None) if batch_first else (None, 0), (None, 0)
    states = hidden if isinstance(hidden, list | tuple) else [hidden]
    operands = [(x, labels), *((state, of_hidden) for state in states)]
    return Signature(operands, [labels, of_hidden, of_hidden])


def recurrent_cell(call: Call) -> Signature | None:
    x, hidden = call.args[:2]
    states = hidden if isinstance(hidden, list | tuple) else [hidden]
    return Signature([(t, (0,)) for t in (x, *states)], (0,)) if x.ndim == 2 else None


def multi_head_attention(call: Call) -> Signature | None:
    if call.x.ndim != 3:
        return None
    padding, mask = call.get(14, "key_padding_mask"), call.get(16, "attn_mask")
    operands = [(x, (None, 0)) for x in call.args[:3]]
    masks = [(x, (0,)) for x, ndim in ((padding, 2), (mask, 3)) if x is not None and x.ndim == ndim]
    # A mask of three dimensions has its rows once for each head, so its length is not theirs.
    by_head = mask is not None and mask.ndim == 3
    regroup = (lambda shard, _: shard) if by_head else None
    return Signature([*operands, *masks], [(None, 0), (0,)], regroup=regroup, is_local=by_head)


def routed_tokens(call: Call) -> Signature:
    """`isotrain.nn`'s experts, which keep tokens apart however they sort them on the way."""
    _, tokens, *by_choice, room = call.args
    operands = [(tokens, (0,)), *((x, (None, 0)) for x in by_choice)]
    return Signature(operands, (0,), is_local=room is not None)


def _loss(call: Call, operands: Sequence[Operand], labels: Labels) -> Signature:
    """torch's functional losses pass on their options by name."""
    if call.kwargs.get("reduction") == "none" or call.kwargs.get("reduce") is False:
        return Signature(operands, labels)
    return Signature(operands, (), summed=labels)


def elementwise_loss(call: Call) -> Signature | None:
    x, labels = call.x, range(max(x.ndim for x in call.tensors()))
    if call.name == "gaussian_nll_loss" and x.ndim < len(labels):
        # The variance lines up with the input, whatever the target's shape.
        return None
    if call.name == "gaussian_nll_loss" and getattr(call.args[2], "ndim", 0) == len(labels) - 1:
        return _loss(call, [*broadcast(call.args[:2], labels), (call.args[2], labels[:-1])], labels)
    # These divide by the input's length or its weights, which add up only if it has the rows.
    by_length = call.kwargs.get("reduction") == "batchmean"
    by_weight = call.name in ("mse_loss", "l1_loss") and call.kwargs.get("weight") is not None
    may_broadcast = x.ndim < len(labels) or (1 in x.shape and state_of(x) is None)
    if (by_length or by_weight) and may_broadcast:
        return None
    if by_length:
        return _loss(call, broadcast(call.tensors(), all_but(labels[1:], x.ndim)), labels[:1])
    return _loss(call, broadcast(call.tensors(), labels), labels)


def class_loss(call: Call) -> Signature | None:
    x = call.x
    target = call.get(2 if call.name == "linear_cross_entropy" else 1, "target")
    of_scores, labels = all_but([1], x.ndim), (0, *range(2, x.ndim))
    operands = [(x, of_scores), (target, of_scores if target.ndim == x.ndim else labels)]
    return _loss(call, operands, labels) if x.ndim > 1 else None


def row_loss(call: Call) -> Signature | None:
    """One value for each row of its positional arguments."""
    rows: list[tuple[Tensor, Labels]] = [(x, (0,)) for x in call.args[:3] if isinstance(x, Tensor)]
    if call.name == "multilabel_soft_margin_loss":
        # It broadcasts, so only matrices have their rows first.
        if (weight := call.kwargs.get("weight")) is not None and weight.ndim > 1:
            rows.append((weight, (0,)))
        if any(x.ndim != 2 for x, _ in rows):
            return None
    return _loss(call, rows, (0,)) if call.x.ndim == 2 else None


def ctc_loss(call: Call) -> Signature | None:
    scores, targets, *lengths = call.args[:4]
    if scores.ndim != 3:
        return None
    rows = [(x, (0,)) for x in (targets, *lengths) if isinstance(x, Tensor)]
    # Targets may be concatenated, and then have a length of their own.
    ragged = targets.ndim == 1
    regroup = (lambda shard, _: shard) if ragged else None
    signature = _loss(call, [(scores, (None, 0)), *rows], (0,))
    return signature._replace(regroup=regroup, is_local=ragged or len(rows) < 3)
