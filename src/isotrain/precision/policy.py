"""Apply a `Precision` to models, gradients and steps."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.config import Precision
from isotrain.errors import InputError, WarnOnce
from isotrain.precision.casts import HALVES, InDtype, Operators, WideNorm, cast
from isotrain.precision.float8 import Float8
from isotrain.precision.lists import Lists, inherited
from isotrain.precision.scale import LossScale
from isotrain.runtime.mesh import Mesh
from isotrain.torch_internals import traced_backward_without_autocast

_NORM = re.compile(r"Norm(?![a-z])")
# Their kernels take half inputs beside float32 weights, and compute in float32 by themselves.
_MIXED_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d)
# On some devices autocast does not bring their inputs to the dtype of their weights.
_NOT_AUTOCAST = (nn.RNNBase, nn.RNNCellBase, nn.Bilinear, nn.EmbeddingBag)
_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Policy:
    """The Engine's calls into mixed precision. In fp32 each does nothing."""

    def __init__(self, precision: Precision, mesh: Mesh, warn: WarnOnce) -> None:
        self._precision, self._warn, self._device = precision, warn, mesh.device.type
        self._half = torch.float16 if precision.dtype == "fp16" else torch.bfloat16
        self.is_mixed = precision.dtype != "fp32"
        self.scaler = LossScale(precision, mesh, warn) if precision.dtype == "fp16" else None
        self.loss_scale = self.scaler.tensor if self.scaler else None
        self._float8 = Float8(mesh, warn) if precision.dtype == "fp8" else None
        self._lists = Lists(precision)
        dtypes = {name: self._dtype(allow) for name, allow in self._lists.operators.items()}
        self._operators = Operators(dtypes, self._device, warn) if dtypes else nullcontext()
        # Whether one process too needs its weights and gradients in buckets. Operators do, because
        # only the backward pass that comes with buckets keeps function modes on.
        self.needs_store = bool(self.scaler or precision.weights == "half" or dtypes)
        # Autocast's cache would hold a copy of every weight that these two settings free.
        self._caches = mesh.layout.zero != 3 and mesh.layout.recompute == "none"

    def _dtype(self, allowed: bool) -> torch.dtype:
        return self._half if allowed else torch.float32

    def adapt(self, model: nn.Module) -> dict[int, torch.dtype]:
        """Ready a model, before it is cut. Returns, by id, the weights to compute with in half."""
        if not self.is_mixed:
            return {}
        listed = self._lists.modules(model)
        verdicts = inherited(model, listed)
        self._check_weights(model, verdicts)
        if self._float8 is not None:
            denied = self._lists.operators.get("linear") is False
            self._float8.convert(model, dict.fromkeys(verdicts, False) if denied else verdicts)
        for module in _called(listed):
            InDtype(module, self._dtype(bool(verdicts[module])), self._device)
        return self._halve(model, verdicts) if self._precision.weights == "half" else {}

    def rounded(self, model: nn.Module) -> dict[int, torch.dtype]:
        """By id, the float32 weights that autocast is likely to round wherever they are used."""
        if not self.is_mixed or self._float8 or self._precision.weights == "half":
            return {}
        likely: dict[int, bool] = {}
        for module, allowed in inherited(model, self._lists.modules(model)).items():
            multiplies = isinstance(module, _PRODUCTS) or type(module).__name__ == "Conv1D"
            for name, p in module.named_parameters(recurse=False):
                fits = multiplies and name == "weight" and p.dtype == torch.float32
                likely[id(p)] = fits and allowed is not False and likely.get(id(p), True)
        return {key: self._half for key, verdict in likely.items() if verdict}

    def _check_weights(self, model: nn.Module, verdicts: dict[nn.Module, bool | None]) -> None:
        dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
        if dtypes == {torch.float64}:
            self._warn(
                "float64",
                f"The precision {self._precision.dtype} has no effect on {type(model).__name__}, "
                "whose weights are float64. Call model.float() before prepare.",
            )
        if self._precision.weights == "half":
            return
        for prefix, module in model.named_modules():
            for name, p in module.named_parameters(prefix, recurse=False):
                loses_scale = self.scaler and p.requires_grad and p.dtype == torch.float16
                if loses_scale or (verdicts[module] is False and p.dtype in HALVES):
                    raise InputError(
                        f"{name!r} is {p.dtype}, but the precision '{self._precision}' needs it "
                        "in float32. Call model.float() before prepare, or add weights=half, "
                        "which keeps float32 master copies."
                    )

    def _halve(
        self, model: nn.Module, verdicts: dict[nn.Module, bool | None]
    ) -> dict[int, torch.dtype]:
        wide: set[int] = set()
        for module, allowed in verdicts.items():
            if allowed is None and _is_norm(module):
                allowed = False
                if not any(type(module).forward is kind.forward for kind in _MIXED_NORMS):
                    WideNorm(module, self._device)
            elif allowed is None and isinstance(module, _NOT_AUTOCAST):
                InDtype(module, self._half, self._device)
            if allowed is False:
                wide.update(map(id, module.parameters(recurse=False)))
            # Running statistics take steps too small for half, and must match the norm's weights.
            if _is_norm(module) and getattr(module, "running_mean", None) is not None:
                wide.update(map(id, module.parameters(recurse=False)))
                module.float()
        for p in model.parameters():
            if p.dtype in HALVES and (p.requires_grad or id(p) in wide):
                p.data = p.data.float()
        halved = (p for p in model.parameters() if p.dtype == torch.float32 and id(p) not in wide)
        return dict.fromkeys(map(id, halved), self._half)

    @contextmanager
    def autocast(self, caches: bool = False) -> Iterator[None]:
        """Without `caches`, it may stay open while the weights change."""
        if not self.is_mixed:
            yield
            return
        with torch.autocast(self._device, self._half, cache_enabled=caches), self._listed():
            try:
                yield
            finally:
                torch.clear_autocast_cache()

    def run_model(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A model's forward pass. What it returns is float32, so that a loss is computed in it."""
        if torch.is_grad_enabled():
            self._lists.refuse_unmatched()
        with self.autocast(self._caches):
            output = forward(*args, **kwargs)
        return cast(output, torch.float32)

    def backward(self) -> AbstractContextManager[Any]:
        """Around each backward pass."""
        return self._mixed_backward() if self.is_mixed else nullcontext()

    @contextmanager
    def _mixed_backward(self) -> Iterator[None]:
        # `torch.cond` and `while_loop` trace their backward pass now. They switch autocast on
        # again if it was on, but take its dtype from the thread, which on a CPU says bf16.
        with torch.autocast(self._device, self._half, enabled=False), self._listed():
            yield

    @contextmanager
    def _listed(self) -> Iterator[None]:
        # The compiler and torch's control flow would lower the backward products of what is denied.
        tracing = traced_backward_without_autocast if self._precision.deny else nullcontext
        with tracing(), self._operators:
            yield

    def unscaling(self, gradients: Sequence[Tensor], factor: Tensor | None) -> Tensor | None:
        """`factor`, less the loss scale, for a backward pass's summed gradients. On every rank."""
        if self.scaler is None:
            return factor
        return self.scaler.unscaling(gradients) * (1 if factor is None else factor)

    def allows_step(self, parameters: Sequence[Tensor], number: int, optimizers: int) -> bool:
        """Called on every rank, once the gradients are whole and unscaled."""
        return self.scaler is None or self.scaler.allows_step(parameters, number, optimizers)

    @property
    def step_was_skipped(self) -> bool:
        return self.scaler is not None and self.scaler.step_was_skipped

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scaler is not None:
            self.scaler.load_state_dict(state)


def _is_norm(module: nn.Module) -> bool:
    has_layers = any(next(child.parameters(), None) is not None for child in module.children())
    names = (kind.__name__ for kind in type(module).__mro__)
    is_parametrization = type(module).__module__.startswith("torch.nn.utils")
    return not (has_layers or is_parametrization) and any(map(_NORM.search, names))


def _called(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """These modules, with the members in place of a container that has no forward."""
    found = []
    for module in modules:
        is_container = type(module).forward is nn.Module.forward
        found += _called(module.children()) if is_container else [module]
    return list(dict.fromkeys(found))
