"""Jobs that are killed at random moments of saving, and restarted. benchmarks/ runs many."""

import os
import random
import signal
import time
from dataclasses import dataclass, field

import torch
import xxhash
from torch import nn

import isotrain
from isotrain.formats.files import locate
from isotrain.formats.native import NativeReader, folders
from tests.harness import DEVICE, RankFailure, run_ranks

RANKS, LAYOUT = 2, "dp=2,zero=3"


@dataclass
class Tally:
    kills: int = 0
    interrupted: int = 0  # Kills that left a half-written or half-deleted checkpoint's files.
    losses: list[str] = field(default_factory=list)


def kill_and_restart(folder, kills, seed, width, root=None, env=None):
    """After each kill, the restart must have the unbroken run's state at the last reported save.

    `root` may be a URL, for a store that the variables in `env` lead to.
    """
    root, journal, rng, tally = (
        root or folder / "run",
        folder / "journal",
        random.Random(seed),
        Tally(),
    )
    journal.write_text("0\n")
    for _ in range(kills):
        reported = int(journal.read_text().split()[-1])
        plan = {
            "victim": rng.randrange(RANKS),
            "moment": rng.random(),
            "blocking": rng.random() < 0.6,
            "overwrite": rng.random() < 0.3,
        }
        try:
            run_ranks(_doomed, RANKS, root, journal, reported, width, plan, env=env)
        except RankFailure as failure:
            if "Lost:" in str(failure) or "CheckpointError" in str(failure):
                tally.losses.append(str(failure))
            elif not (folder / "killed").exists():
                raise
        (folder / "killed").unlink(missing_ok=True)
        tally.kills += 1
        ((has_leftovers, damage),) = run_ranks(_survey, 1, root, env=env)
        tally.interrupted += has_leftovers
        tally.losses += damage
    step, resumed = run_ranks(_resumed, RANKS, root, width, env=env)[0]
    if resumed != run_ranks(_unbroken, RANKS, step, width)[0]:
        tally.losses.append(f"step {step} is not that of the unbroken run")
    if step < int(journal.read_text().split()[-1]):
        tally.losses.append(f"the last restart fell back to step {step}")
    return tally


def _survey(root):
    """Whether a save or a deletion is half done, and the damage in all that looks finished."""
    root = locate(root)
    damage = [problem for step in folders.steps_in(root) for problem in NativeReader(step).check()]
    return any(root.glob(f"step-*/{folders.MARKER}")), damage


class _Run:
    def __init__(self, width):
        torch.manual_seed(0)
        self.engine, self.width = isotrain.Engine(LAYOUT), width
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(4))
        )
        self.model, self.optimizer = self.engine.prepare(
            model, torch.optim.Adam(model.parameters())
        )

    def step(self):
        self.engine.backward(self.model(torch.randn(2, self.width, device=DEVICE)).square().mean())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def fingerprint(self):
        # One more step brings the optimizer's state and the random state into the weights.
        self.step()
        digest = xxhash.xxh3_64()
        for tensor in self.engine.get_state_dict(self.model).values():
            digest.update(tensor.numpy())
        return digest.hexdigest()


def _doomed(root, journal, reported, width, plan):
    run = _Run(width)
    engine = run.engine
    engine.load_state(root, missing_ok=True)
    assert engine.step >= reported, f"Lost: step {reported} was saved, but {engine.step} loaded"

    def save(blocking=True):
        engine.save_state(root, keep=1, blocking=blocking)
        if blocking and engine.is_main_process:
            with journal.open("a") as stream:
                print(engine.step, file=stream)

    run.step()
    began = time.perf_counter()
    save()
    seconds = time.perf_counter() - began
    if not plan["overwrite"]:
        run.step()
    if engine.process_index == plan["victim"]:
        _kill_me_in(plan["moment"] * seconds, journal.with_name("killed"))
    while True:
        save(plan["blocking"])
        run.step()


def _kill_me_in(seconds, mark):
    victim = os.getpid()
    if os.fork() == 0:
        time.sleep(seconds)
        if os.getppid() == victim:
            mark.touch()
            os.kill(victim, signal.SIGKILL)
        os._exit(0)


def _resumed(root, width):
    run = _Run(width)
    run.engine.load_state(root)
    return run.engine.step, run.fingerprint()


def _unbroken(steps, width):
    run = _Run(width)
    for _ in range(steps):
        run.step()
    return run.fingerprint()
