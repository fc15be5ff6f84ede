"""Linear layers whose products run in torchao's float8, with their parameters left in place."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor, nn

from isotrain.errors import InputError, WarnOnce
from isotrain.extras import require
from isotrain.nn.replacement import Replacement
from isotrain.precision.casts import cast
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.wrapper import Wrapper

# The kernels need both sides of a weight to be multiples of this.
_MULTIPLE = 16
_FIRST_GPU = (8, 9)


class Float8:
    def __init__(self, mesh: Mesh, warn: WarnOnce) -> None:
        layout, self._warn = mesh.layout, warn
        if layout.tp > 1 or layout.cp > 1:
            whole = {"tp": 1, "tp_mode": "1d", "depth": 1, "sp": False, "cp": 1, "zero": 3}
            nearest = dataclasses.replace(layout, dp=mesh.job.size // layout.pp, **whole)  # type: ignore[arg-type]
            raise InputError(
                f"fp8 needs each linear layer whole on a rank, which tp and cp do not give. Use "
                f"the layout '{nearest}', or bf16."
            )
        float8 = require("torchao.float8", "fp8", "fp8")
        is_gpu = mesh.device.type == "cuda"
        native = is_gpu and torch.cuda.get_device_capability(mesh.device) >= _FIRST_GPU
        if is_gpu and not native:
            warn("fp8", "This GPU has no float8 products, so fp8 is emulated, slowly. Use bf16.")
        # A scale depends on the rows that a rank has. As a power of two it leaves the mantissas
        # alone, so every layout rounds alike, down to where values underflow.
        config = float8.Float8LinearConfig(
            emulate=not native, pad_inner_dim=native, round_scales_to_power_of_2=True
        )
        blank = nn.Linear(_MULTIPLE, _MULTIPLE, bias=False, device="meta")
        self._layer: nn.Module = float8.convert_to_float8_training(blank, config=config)

    def convert(self, model: nn.Module, verdicts: dict[nn.Module, bool | None]) -> None:
        """Convert the layers that fit and are not denied. A model's head has to be allowed."""
        # peft's wrapper hands this on to the model inside it.
        head = getattr(model, "get_output_embeddings", lambda: None)()
        layers = {
            name: module
            for name, module in model.named_modules()
            if type(module).forward is nn.Linear.forward
            and not any(size % _MULTIPLE or not size for size in _sides(module))
            and (verdicts[module] or (verdicts[module] is None and module is not head))
        }
        if not layers:
            self._warn(
                f"fp8 {type(model).__name__}",
                f"fp8 leaves all of {type(model).__name__} in bf16: it converts nn.Linear layers "
                f"whose sizes are multiples of {_MULTIPLE}, and found none to convert.",
            )
        for name, module in layers.items():
            _Float8Linear(module, name, self._layer, self._warn)


def _sides(linear: nn.Module) -> tuple[int, int]:
    return getattr(linear, "in_features", 0), getattr(linear, "out_features", 0)


class _Float8Linear(Replacement):
    """Lends the module's weight of the moment, which a layout may swap, to torchao's layer."""

    def __init__(self, module: nn.Module, name: str, layer: nn.Module, warn: WarnOnce) -> None:
        super().__init__(module, "float8")
        self._name, self._layer, self._warn = name, layer, warn

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self.__self__.weight, self.__self__.bias
        assert isinstance(weight, Tensor)
        device = input.device.type
        if not torch.is_autocast_enabled(device) or not input.numel():
            return self.__wrapped__(input)  # type: ignore[no-any-return]
        if isinstance(input, Wrapper) or isinstance(weight, Wrapper):
            self._warn(
                f"fp8 {self._name}",
                f"In this layout {self._name!r} runs in bf16, not in fp8, since it lies outside "
                f"the model's blocks. Add deny={self._name} to the precision to have it the same "
                "in every layout.",
            )
            return self.__wrapped__(input)  # type: ignore[no-any-return]
        with torch.autocast(device, enabled=False):
            rows = cast(input, torch.bfloat16)
            product: Tensor = torch.func.functional_call(self._layer, {"weight": weight}, rows)
        return product + bias.to(product.dtype) if isinstance(bias, Tensor) else product
