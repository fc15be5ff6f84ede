"""The order in which each rank works through the micro-batches."""

from typing import Literal, NamedTuple

from isotrain.layout import Layout


class Action(NamedTuple):
    """Under zero-bubble, "backward" leaves the weights' gradients to a later "weights"."""

    kind: Literal["forward", "backward", "weights"]
    part: int
    stage: int


def stages_a_rank(layout: Layout) -> int:
    """Stage `s` runs on rank `s % pp`."""
    return 2 if layout.schedule == "interleaved" else 1


def schedule_for(layout: Layout, parts: int) -> list[list[Action]]:
    """Each pipeline rank's actions. Sends never wait, so any order without a cycle runs."""
    return [_actions(layout, parts, rank) for rank in range(layout.pp)]


def _actions(layout: Layout, parts: int, rank: int) -> list[Action]:
    ranks, kind = layout.pp, layout.schedule or "1f1b"
    stages = [rank + ranks * turn for turn in range(stages_a_rank(layout))]
    # Interleaving takes the parts through one stage after another in rounds of at least `ranks`.
    count = max(parts // ranks, 1)
    rounds = [range(parts * turn // count, parts * (turn + 1) // count) for turn in range(count)]
    forwards = [Action("forward", p, s) for some in rounds for s in stages for p in some]
    backwards = [Action("backward", p, s) for some in rounds for s in stages[::-1] for p in some]

    later_ranks = ranks - 1 - rank
    ahead = {
        "gpipe": len(forwards),
        "interleaved": 2 * later_ranks + max(map(len, rounds)),
    }.get(kind, later_ranks)
    actions, postponed = forwards[:ahead], []
    for index, backward in enumerate(backwards):
        actions += [*forwards[ahead + index : ahead + index + 1], backward]
        if kind == "zero-bubble":
            # Later ranks finish early, so they save their weight gradients to fill the drain.
            postponed.append(backward._replace(kind="weights"))
            if len(postponed) > rank:
                actions.append(postponed.pop(0))
    return actions + postponed
