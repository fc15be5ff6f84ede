"""Pipeline schedules (GPipe, 1F1B, interleaved, zero-bubble), with their sends and receives."""

import functools
import itertools
from collections import deque
from typing import Literal, NamedTuple

from isotrain.layout import Layout


class Action(NamedTuple):
    """Under zero-bubble, "backward" leaves the weights' gradients to a later "weights"."""

    kind: Literal["forward", "backward", "weights"]
    micro_batch: int
    stage: int


class Exchange(NamedTuple):
    """Sends and receives that start as one batch. Each is named by the action that it feeds."""

    sends: tuple[Action, ...]
    receives: tuple[Action, ...]


Program = list[Action | Exchange]


def stages_a_rank(layout: Layout) -> int:
    """Stage `s` runs on rank `s % pp`."""
    return 2 if layout.schedule == "interleaved" else 1


def schedule_for(layout: Layout, micro_batches: int) -> list[list[Action]]:
    """Each pipeline rank's actions."""
    return [_actions(layout, micro_batches, rank) for rank in range(layout.pp)]


@functools.lru_cache(maxsize=16)
def programs_for(layout: Layout, micro_batches: int, forward_only: bool = False) -> list[Program]:
    """Each pipeline rank's actions, with the exchanges between them.

    Under NCCL a send ends only when it is received, and can hold up all that follows. So the
    schedule is played through here under that rule: a message passes at the first moment when
    neither of its ranks is computing, and a rank's messages of one moment form one batch. All ranks
    keep to that order of moments, so none can wait for one that waits for it, whatever the real
    timing. In steady 1F1B this pairs each send with the next receive, as Megatron does.
    """
    queues = [
        deque(action for action in actions if action.kind == "forward" or not forward_only)
        for actions in schedule_for(layout, micro_batches)
    ]
    ranks, stages = range(layout.pp), layout.pp * stages_a_rank(layout)
    feeds = {
        action: action._replace(stage=stage)
        for action in itertools.chain(*queues)
        if action.kind != "weights"
        if 0 <= (stage := action.stage + (1 if action.kind == "forward" else -1)) < stages
    }
    backward_time = 1 if layout.schedule == "zero-bubble" else 2
    programs: list[Program] = [[] for _ in ranks]
    awaited, free_at, now = set(feeds.values()), [0 for _ in ranks], 0
    unsent: dict[int, Action] = {}
    while unsent or any(queues):
        idle = {rank for rank in ranks if free_at[rank] <= now}
        passing = {
            rank: fed for rank, fed in unsent.items() if {rank, fed.stage % layout.pp} <= idle
        }
        awaited.difference_update(passing.values())
        for rank in idle:
            sends = (unsent.pop(rank),) if rank in passing else ()
            receives = tuple(fed for fed in passing.values() if fed.stage % layout.pp == rank)
            if sends or receives:
                programs[rank].append(Exchange(sends, receives))
            if rank not in unsent and queues[rank] and queues[rank][0] not in awaited:
                programs[rank].append(action := queues[rank].popleft())
                free_at[rank] = now + (backward_time if action.kind == "backward" else 1)
                if action in feeds:
                    unsent[rank] = feeds[action]
        assert passing or max(free_at) > now, "the schedule has a cycle"
        now += 1
    return [_receiving_late(program) for program in programs]


def _receiving_late(program: Program) -> Program:
    """Real actions take uneven times, so work that needs no message does not wait for one.

    The exchanges keep their order, and with it the guarantee against deadlock.
    """
    program = list(program)
    for place in range(len(program) - 1):
        entry, following = program[place : place + 2]
        if isinstance(entry, Action) or isinstance(following, Exchange):
            continue
        if not entry.sends and following not in entry.receives:
            program[place : place + 2] = following, entry
    return program


def _actions(layout: Layout, micro_batches: int, rank: int) -> list[Action]:
    ranks, kind = layout.pp, layout.schedule or "1f1b"
    stages = [rank + ranks * turn for turn in range(stages_a_rank(layout))]
    # Interleaving takes micro-batches through each stage in turn, in rounds of at least `ranks`.
    count = max(micro_batches // ranks, 1)
    rounds = [
        range(micro_batches * turn // count, micro_batches * (turn + 1) // count)
        for turn in range(count)
    ]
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
