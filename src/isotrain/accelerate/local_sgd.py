"""`accelerate.local_sgd`, for the scripts that make it optional."""

from typing import Self

from torch import nn

from isotrain.accelerate.state import PartialState
from isotrain.accelerate.unsupported import unsupported


class LocalSGD:
    """Does nothing where Accelerate's does nothing: on one process, or with `enabled=False`.

    Otherwise it is refused, since isotrain keeps the processes' weights equal.
    """

    def __init__(
        self,
        accelerator: PartialState,
        model: nn.Module,
        local_sgd_steps: int,
        enabled: bool = True,
    ) -> None:
        if enabled and accelerator.num_processes > 1:
            raise unsupported(
                "LocalSGD, in which each process trains weights of its own",
                f"To communicate as rarely, give gradient_accumulation_steps={local_sgd_steps}.",
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """There is nothing to average."""

    def step(self) -> None:
        """There is nothing to average."""
