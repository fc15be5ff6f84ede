"""Loss, accuracy and perplexity: sums over the whole data set, never means of means."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.errors import InputError
from isotrain.hooks.base import IGNORED, Hook, Outcome, Run, check_count


class _Mean(Hook):
    """Reports the quotient of two sums over an evaluation."""

    priority = 30
    name: str

    def before_evaluation(self, run: Run) -> None:
        self._sums = torch.zeros(2, dtype=torch.float64, device=run.engine.device)

    def evaluated(self, run: Run) -> None:
        run.metrics[self.name] = float(self._sums[0] / self._sums[1])

    def _add(self, run: Run, values: Tensor, targets: Tensor) -> None:
        """Count `values` where there is a target. Ranks exchange two numbers for each row."""
        counted = targets != IGNORED
        sums = [_by_row(torch.where(counted, values, 0)), _by_row(counted)]
        self._sums += run.engine.gather(torch.stack(sums, 1)).sum(0)

    def _classified(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        logits, targets = outcome.logits, outcome.targets
        if not _are_classes(targets) or not isinstance(logits, Tensor):
            found = "these are missing, or the labels are not integers"
        elif logits.shape[:-1] != targets.shape or logits.shape[-1] < 2:
            found = f"their shapes are {tuple(logits.shape)} and {tuple(targets.shape)}"
        else:
            return logits, targets
        raise InputError(
            f"The {type(self).__name__} hook needs logits whose last dimension runs over the "
            f"classes, and a class index for each, but {found}."
        )


class Loss(_Mean):
    """`train/loss`, the mean over the steps since the last report, and `eval/loss`.

    In an evaluation a batch counts by its declared weight, else its class labels, else its rows.

    Examples:
        >>> Trainer(model, hooks=[Loss()], default_hooks=False).evaluate(loader)["eval/loss"]
    """

    name = "eval/loss"

    def __init__(self) -> None:
        self._total: Any = 0.0
        self._steps = 0

    def after_step(self, run: Run) -> None:
        assert run.loss is not None
        self._total, self._steps = self._total + run.loss.double(), self._steps + 1

    def report(self, run: Run) -> None:
        if self._steps:
            run.metrics["train/loss"] = float(self._total) / self._steps
        if run.grad_norm is not None:
            run.metrics["train/grad_norm"] = float(run.grad_norm)
        self._total, self._steps = 0.0, 0

    def after_evaluation_batch(self, run: Run, outcome: Outcome) -> None:
        if outcome.loss is None:
            return
        weight = run.rows if outcome.weight is None else outcome.weight
        if outcome.weight is None and _are_classes(outcome.targets):
            weight = run.engine.gather(_by_row(outcome.targets != IGNORED)).sum()
        count = torch.as_tensor(weight, dtype=torch.float64, device=self._sums.device)
        # A batch without labels has a loss of NaN, and no weight.
        self._sums += torch.stack([torch.where(count > 0, outcome.loss * count, 0), count])

    def state_dict(self) -> dict[str, Any]:
        return {"total": float(self._total), "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._total, self._steps = state["total"], state["steps"]


class Accuracy(_Mean):
    """`eval/accuracy`: the share of right predictions, among the labels that are not -100.

    Args:
        top_k: A label among so many highest logits is right. With 5, the name is
            `eval/top5_accuracy`.

    Examples:
        >>> Trainer(model, hooks=[Accuracy(5)]).evaluate(loader)["eval/top5_accuracy"]
    """

    def __init__(self, top_k: int = 1) -> None:
        check_count("top_k", top_k)
        self.top_k = top_k
        self.name = "eval/accuracy" if top_k == 1 else f"eval/top{top_k}_accuracy"

    def after_evaluation_batch(self, run: Run, outcome: Outcome) -> None:
        logits, targets = self._classified(outcome)
        if self.top_k == 1:
            self._add(run, logits.argmax(-1) == targets, targets)
        else:
            best = logits.topk(min(self.top_k, logits.shape[-1])).indices
            self._add(run, (best == targets.unsqueeze(-1)).any(-1), targets)


class Perplexity(_Mean):
    """`eval/perplexity`: e to the mean cross-entropy of all labelled tokens, with no other term.

    Examples:
        >>> Trainer(model, hooks=[Perplexity()]).evaluate(loader)["eval/perplexity"]
    """

    name = "eval/perplexity"

    def after_evaluation_batch(self, run: Run, outcome: Outcome) -> None:
        logits, targets = self._classified(outcome)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        losses = F.cross_entropy(logits.flatten(0, -2), targets.flatten().long(), reduction="none")
        self._add(run, losses.view(targets.shape), targets)

    def evaluated(self, run: Run) -> None:
        entropy = float(self._sums[0] / self._sums[1])
        run.metrics[self.name] = math.inf if entropy > 700 else math.exp(entropy)


def _are_classes(targets: Any) -> bool:
    return isinstance(targets, Tensor) and targets.dtype in (torch.int64, torch.int32)


def _by_row(values: Tensor) -> Tensor:
    return values.double().unsqueeze(-1).flatten(1).sum(1)
