"""LAMB and LARS: each parameter's step is scaled by a trust ratio made of whole-tensor norms.

They use only multi-tensor elementwise operations and norms, which sharded tensors make exact.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from isotrain.errors import InputError
from isotrain.torch_internals import foreach


class _Layerwise(Optimizer):
    """Checks the groups, and hands each to `_update`."""

    shards_exactly = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self.defaults | param_group
        for key in ("lr", "eps", "weight_decay", "trust_coefficient"):
            if not settings.get(key, 0) >= 0:
                raise InputError(f"{key}={settings[key]} is not valid: give 0 or more.")
        for key in self.defaults.keys() & {"betas", "momentum"}:
            rates = settings[key] if key == "betas" else [settings[key]]
            if not all(0 <= rate < 1 for rate in rates):
                raise InputError(f"{key}={settings[key]} is not valid: stay from 0 to below 1.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            # A list's norms are stacked, so its tensors must agree in dtype and device.
            alike: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if parameter.grad.is_sparse or parameter.is_complex():
                    raise InputError(
                        f"{type(self).__name__} takes dense, real gradients only. Give sparse or "
                        "complex parameters to another optimizer."
                    )
                alike.setdefault((parameter.dtype, parameter.device), []).append(parameter)
            for parameters in alike.values():
                self._update(group, parameters, [parameter.grad for parameter in parameters])
        return loss

    def _update(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Any]) -> None:
        raise NotImplementedError

    def _buffers(self, weights: Sequence[Tensor], key: str) -> list[Tensor]:
        for weight in weights:
            if key not in self.state[weight]:
                self.state[weight][key] = torch.zeros_like(weight)
        return [self.state[weight][key] for weight in weights]


class LAMB(_Layerwise):
    """Adam with decoupled weight decay and a trust ratio (You et al., 2020).

    `u = m̂ / (√v̂ + eps) + weight_decay × w`, then `w −= lr × ‖w‖ / ‖u‖ × u`. The ratio is 1 where
    either norm is zero, and in groups with `adapt=False`, the usual choice for biases and norms.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The decay rates of the gradient's mean and of its square's.
        eps: Added to the denominator.
        weight_decay: The decoupled decay.
        adapt: Whether the trust ratio is applied.

    Examples:
        >>> optimizer = LAMB(model.parameters(), lr=2e-3)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        adapt: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"adapt": adapt})

    def _update(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Any]) -> None:
        beta1, beta2 = group["betas"]
        means, squares = self._buffers(weights, "exp_avg"), self._buffers(weights, "exp_avg_sq")
        foreach("lerp_")(means, gradients, 1 - beta1)
        foreach("mul_")(squares, beta2)
        foreach("addcmul_")(squares, gradients, gradients, 1 - beta2)
        steps = [self._count_step(weight) for weight in weights]

        # The denominators turn into the updates, so that a step needs one temporary list.
        updates = foreach("div")(squares, [1 - beta2**step for step in steps])
        foreach("sqrt_")(updates)
        foreach("add_")(updates, group["eps"])
        foreach("mul_")(updates, [1 - beta1**step for step in steps])
        foreach("reciprocal_")(updates)
        foreach("mul_")(updates, means)
        if group["weight_decay"]:
            foreach("add_")(updates, weights, alpha=group["weight_decay"])
        if group["adapt"]:
            weight_norms, update_norms = _norms(weights, updates)
            ratios = _where_defined(weight_norms / update_norms, weight_norms, update_norms)
            foreach("mul_")(updates, ratios)
        foreach("add_")(weights, updates, alpha=-float(group["lr"]))

    def _count_step(self, weight: Tensor) -> int:
        # A tensor on the host, as Adam's is, so that the two have the same state.
        state = self.state[weight]
        state["step"] = state.get("step", torch.zeros((), dtype=torch.float32, device="cpu")) + 1
        return int(state["step"])


class LARS(_Layerwise):
    """SGD with momentum and a trust ratio (You, Gitman and Ginsburg, 2017).

    `r = trust_coefficient × ‖w‖ / (‖g‖ + weight_decay × ‖w‖ + eps)`, then
    `v = momentum × v + lr × r × (g + weight_decay × w)` and `w −= v`. The ratio is 1 where either
    norm is zero, and in groups with `adapt=False`, the usual choice for biases and norms.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        momentum: The velocity's decay rate.
        weight_decay: The L2 penalty.
        trust_coefficient: The ratio's factor.
        eps: Added to the ratio's denominator.
        adapt: Whether the trust ratio is applied.

    Examples:
        >>> optimizer = LARS(model.parameters(), lr=4.8, weight_decay=1e-6)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 1e-3,
        eps: float = 0.0,
        adapt: bool = True,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "eps": eps}
        super().__init__(
            params, defaults | {"trust_coefficient": trust_coefficient, "adapt": adapt}
        )

    def _update(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Any]) -> None:
        updates = foreach("add")(gradients, weights, alpha=group["weight_decay"])
        if group["adapt"]:
            weight_norms, gradient_norms = _norms(weights, gradients)
            bounds = gradient_norms + group["weight_decay"] * weight_norms + group["eps"]
            ratios = group["trust_coefficient"] * weight_norms / bounds
            foreach("mul_")(updates, _where_defined(ratios, weight_norms, gradient_norms))
        velocities = self._buffers(weights, "momentum_buffer")
        foreach("mul_")(velocities, group["momentum"])
        foreach("add_")(velocities, updates, alpha=float(group["lr"]))
        foreach("sub_")(weights, velocities)


def _norms(first: Sequence[Tensor], second: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The norms of two equally long lists. One call costs sharded ranks one collective."""
    return torch.stack(foreach("norm")([*first, *second])).chunk(2)


def _where_defined(ratios: Tensor, first_norms: Tensor, second_norms: Tensor) -> list[Tensor]:
    return list(torch.where((first_norms == 0) | (second_norms == 0), 1, ratios).unbind())
