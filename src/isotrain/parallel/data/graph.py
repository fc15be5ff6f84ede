"""What a backward pass is going to touch."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from isotrain.runtime.group import Group
from isotrain.torch_internals import sequence_number

# Nodes that save nothing and are linear, so that they can be run on a term of a sum.
_LINEAR = re.compile("(T|Transpose|Permute|View|Unsqueeze|ToCopy|Clone)Backward0")


@dataclass
class Graph:
    """`nodes` with their numbers; `leaves` with the number of the last node to reach each."""

    nodes: list[tuple[int, Node]]
    leaves: list[tuple[int, Tensor]]


def walk(roots: Sequence[Tensor]) -> Graph:
    stack = list(dict.fromkeys(get_gradient_edge(root).node for root in roots))
    reached_by = dict.fromkeys(stack, 0)
    nodes, accumulators = [], []
    while stack:
        node = stack.pop()
        if hasattr(node, "variable"):
            accumulators.append(node)
            continue
        number = sequence_number(node)
        nodes.append((number, node))
        for child, _ in node.next_functions:
            if child is None:
                continue
            if child not in reached_by:
                stack.append(child)
            reached_by[child] = min(number, reached_by.get(child, number))
    return Graph(nodes, [(reached_by[node], node.variable) for node in accumulators])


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
