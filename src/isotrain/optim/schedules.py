"""torch's schedules, after a linear warm-up and a flat delay. All are stepped once a step.

`warmup` and `delay` are steps, or fractions of `total_steps` if they are below 1. Both count
towards `total_steps`, so flat-then-anneal is `cosine(optimizer, total_steps, delay=0.72)`. The
optimizer's learning rate is the peak, and after `total_steps` the last rate holds.
"""

from collections.abc import Sequence

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from isotrain.errors import InputError


def warmed_up(scheduler: LRScheduler, warmup: int = 0, delay: int = 0) -> LRScheduler:
    """A scheduler of your own, put off by a linear warm-up and a flat delay.

    Args:
        scheduler: Any of torch's that is not made of others.
        warmup: The steps of linear rise.
        delay: The steps at the peak after that.

    Examples:
        >>> warmed_up(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), warmup=100)
    """
    if isinstance(scheduler, lr_scheduler.SequentialLR | lr_scheduler.ChainedScheduler):
        # torch would fail only once the warm-up is over.
        raise InputError(
            "warmed_up cannot put off a scheduler that is made of others. Give isotrain's own "
            "schedules their `warmup` and `delay`, or put a LinearLR first among the others."
        )
    return _sequence(scheduler, _steps("warmup", warmup), _steps("delay", delay))


def cosine(
    optimizer: Optimizer, total_steps: int, warmup: float = 0, delay: float = 0, min_lr: float = 0.0
) -> LRScheduler:
    """Half a cosine wave down to `min_lr`.

    Args:
        optimizer: Its learning rate is the peak.
        total_steps: The whole length, after which the last rate holds.
        warmup: The steps of linear rise, or their fraction of `total_steps`.
        delay: The flat steps after that, or their fraction.
        min_lr: The rate at the end.

    Examples:
        >>> scheduler = cosine(optimizer, total_steps=5000, warmup=0.02)
    """
    rise, flat, fall = _phases(total_steps, warmup, delay)
    return _sequence(lr_scheduler.CosineAnnealingLR(optimizer, fall, min_lr), rise, flat, fall + 1)


def linear(
    optimizer: Optimizer,
    total_steps: int,
    warmup: float = 0,
    delay: float = 0,
    end_factor: float = 0.0,
) -> LRScheduler:
    """A straight line down to `end_factor` times the peak.

    Args:
        optimizer: Its learning rate is the peak.
        total_steps: The whole length, after which the last rate holds.
        warmup: The steps of linear rise, or their fraction of `total_steps`.
        delay: The flat steps after that, or their fraction.
        end_factor: The rate at the end, as a share of the peak.

    Examples:
        >>> scheduler = linear(optimizer, total_steps=5000, warmup=100)
    """
    rise, flat, fall = _phases(total_steps, warmup, delay)
    return _sequence(lr_scheduler.LinearLR(optimizer, 1.0, end_factor, fall), rise, flat)


def polynomial(
    optimizer: Optimizer, total_steps: int, warmup: float = 0, delay: float = 0, power: float = 2.0
) -> LRScheduler:
    """The peak times the remaining fraction to the `power`.

    Args:
        optimizer: Its learning rate is the peak.
        total_steps: The whole length, after which the last rate holds.
        warmup: The steps of linear rise, or their fraction of `total_steps`.
        delay: The flat steps after that, or their fraction.
        power: The exponent.

    Examples:
        >>> scheduler = polynomial(optimizer, total_steps=5000, power=0.5)
    """
    rise, flat, fall = _phases(total_steps, warmup, delay)
    return _sequence(lr_scheduler.PolynomialLR(optimizer, fall, power), rise, flat)


def multi_step(
    optimizer: Optimizer,
    total_steps: int,
    milestones: Sequence[float],
    warmup: float = 0,
    delay: float = 0,
    gamma: float = 0.1,
) -> LRScheduler:
    """A cut in the rate at each milestone.

    Args:
        optimizer: Its learning rate is the peak.
        total_steps: The whole length, after which the last rate holds.
        warmup: The steps of linear rise, or their fraction of `total_steps`.
        delay: The flat steps after that, or their fraction.
        milestones: Steps from the start of training, or fractions.
        gamma: The factor of each cut.

    Examples:
        >>> scheduler = multi_step(optimizer, total_steps=5000, milestones=[0.5, 0.75])
    """
    rise, flat, _ = _phases(total_steps, warmup, delay)
    cuts = [_steps("milestones", step, total_steps) - rise - flat for step in milestones]
    if any(cut < 0 for cut in cuts):
        raise InputError(
            f"milestones={list(milestones)} has one inside the {rise + flat} steps of warm-up and "
            "delay. Milestones count from the start of training."
        )
    return _sequence(lr_scheduler.MultiStepLR(optimizer, cuts, gamma), rise, flat)


def one_cycle(
    optimizer: Optimizer,
    total_steps: int,
    warmup: float = 0,
    delay: float = 0,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    cycle_momentum: bool = True,
) -> LRScheduler:
    """torch's one-cycle policy. Warm-up and delay lead to its first rate, peak / `div_factor`.

    Args:
        optimizer: Its learning rate is the peak.
        total_steps: The whole length, after which the last rate holds.
        warmup: The steps of linear rise, or their fraction of `total_steps`.
        delay: The flat steps after that, or their fraction.
        pct_start: The share of the cycle in which the rate rises.
        div_factor: The peak over the cycle's first rate.
        final_div_factor: The first rate over the last.
        cycle_momentum: Whether momentum moves against the rate.

    Examples:
        >>> scheduler = one_cycle(optimizer, total_steps=5000)
    """
    rise, flat, length = _phases(total_steps, warmup, delay)
    if pct_start * length == 1:
        # torch divides by the length of the rise, less one.
        raise InputError(f"pct_start={pct_start} makes the cycle rise in one step. Raise it.")
    cycle = lr_scheduler.OneCycleLR(
        optimizer,
        [group["lr"] for group in optimizer.param_groups],
        length,
        pct_start=float(pct_start),
        div_factor=div_factor,
        final_div_factor=final_div_factor,
        cycle_momentum=cycle_momentum,
    )
    return _sequence(cycle, rise, flat, length)


def _sequence(main: LRScheduler, rise: int, flat: int, length: int | None = None) -> LRScheduler:
    """`length` cuts off a scheduler that would otherwise turn upwards or raise."""
    optimizer = main.optimizer
    phases, starts = [main], []
    if rise + flat:
        # LinearLR stays at the peak once it is there, which is the delay.
        phases.insert(0, lr_scheduler.LinearLR(optimizer, 1 / (rise + 1), 1.0, rise))
        starts.append(rise + flat)
    if length is not None:
        phases.append(lr_scheduler.MultiplicativeLR(optimizer, _unchanged))
        starts.append(rise + flat + length)
    return lr_scheduler.SequentialLR(optimizer, phases, starts) if starts else main


def _unchanged(step: int) -> float:
    return 1.0


def _phases(total_steps: int, warmup: float, delay: float) -> tuple[int, int, int]:
    """The steps of warm-up, of delay, and after them."""
    if total_steps < 1:
        raise InputError(f"total_steps={total_steps} is not valid: give 1 or more.")
    rise, flat = _steps("warmup", warmup, total_steps), _steps("delay", delay, total_steps)
    if rise + flat > total_steps:
        raise InputError(
            f"The warm-up ({rise} steps) and the delay ({flat}) are longer than the run's "
            f"{total_steps} steps. Shorten them, or give them as fractions such as 0.1."
        )
    return rise, flat, max(total_steps - rise - flat, 1)


def _steps(name: str, value: float, total_steps: int | None = None) -> int:
    if total_steps is not None and 0 < value < 1:
        return round(value * total_steps)
    if value < 0 or not float(value).is_integer():
        fraction = ", or a fraction below 1" if total_steps else ""
        raise InputError(f"{name}={value} is not valid: give a whole number of steps{fraction}.")
    return int(value)
