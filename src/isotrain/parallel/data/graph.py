"""What a backward pass is going to touch."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from isotrain.torch_internals import sequence_number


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
