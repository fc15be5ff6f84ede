"""Walk the autograd graph before a backward pass, to find the parameters that get gradients."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node, get_gradient_edge

from isotrain.runtime.group import Group
from isotrain.torch_internals import AccumulateGrad, sequence_number

# Nodes that save nothing and are linear, so that they can be run on a term of a sum.
_LINEAR = re.compile("(T|Transpose|Permute|View|Unsqueeze|ToCopy|Clone)Backward0")


@dataclass
class BackwardGraph:
    """`leaves` come with the sequence number of the last of the `nodes` to reach each."""

    nodes: list[Node]
    leaves: list[tuple[int, Tensor]]
    # Those of the nodes that are written in Python.
    custom: list[Node]


def walk(roots: Sequence[Tensor]) -> BackwardGraph:
    first = dict.fromkeys(get_gradient_edge(root).node for root in roots)
    nodes = [node for node in first if type(node) is not AccumulateGrad]
    seen = {None, *nodes}
    last: dict[Any, int] = {node: 0 for node in first if node not in seen}
    for node in nodes:
        for child, _ in node.next_functions:
            if type(child) is AccumulateGrad:
                number = sequence_number(node)
                last[child] = min(number, last.get(child, number))
            elif child not in seen:
                seen.add(child)
                nodes.append(child)  # type: ignore[arg-type]
    leaves = [(number, node.variable) for node, number in last.items()]
    return BackwardGraph(nodes, leaves, [node for node in nodes if isinstance(node, FunctionCtx)])


def shared_leaf(node: Node) -> Tensor | None:
    """The leaf whose gradient `node` is going to sum over `cp` or `tp` ranks, if there is one."""
    return getattr(_path(node)[-1], "variable", None) if hasattr(node, "collector") else None


def collect_terms(node: Node, collect: Callable[[Group, Tensor], None] | None) -> None:
    """Have such a node leave the sum to `collect`, which gets the ranks and this one's term."""
    steps: list[Any] = _path(node)[:-1]

    def collector(group: Group, term: Tensor) -> None:
        assert collect is not None
        for step in steps:
            term = step(term)
        collect(group, term)

    vars(node)["collector"] = collect and collector


def _path(node: Node) -> list[Node | None]:
    path = [node.next_functions[0][0]]
    while path[-1] is not None and _LINEAR.fullmatch(path[-1].name()):
        path.append(path[-1].next_functions[0][0])
    return path
