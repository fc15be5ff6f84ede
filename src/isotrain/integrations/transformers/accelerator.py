"""Accelerate's own `Accelerator` for one process, with an Engine beneath it."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn, optim
from torch.utils.data import DataLoader, IterableDataset

from isotrain.engine import Engine


class EngineAccelerator(Accelerator):
    """What it is given waits for `start`, so that the Engine gets the trained model first, and
    `auto` gets the optimizer and the loader with it."""

    # TRL seeds and slices by it.
    process_index = 0
    is_main_process = True

    def __init__(self, engine: Engine, trainer: Any, stock: Any) -> None:
        self.engine, self._trainer = engine, trainer
        self.is_main_process = engine.is_main_process
        self._waiting: list[Any] = []
        self._has_started = False
        # Accelerate's dispatcher would read a stream on the first rank, as the Engine does.
        self._dispatches = stock.dataloader_config.dispatch_batches
        super().__init__(
            mixed_precision="no",
            dataloader_config=replace(stock.dataloader_config, dispatch_batches=False),
        )

    def start(self) -> None:
        waiting, self._waiting, self._has_started = self._waiting, [], True
        given = [x.base_dataloader if type(x) is DataLoaderShard else x for x in waiting]
        self.engine.prepare(self._trainer.model, *given)
        for loader in (x for x in waiting if type(x) is DataLoaderShard):
            loader.base_dataloader = self.engine.prepare(loader.base_dataloader)

    def take(self, item: Any) -> None:
        """Hand a model, an optimizer or one of Accelerate's loaders to the Engine."""
        self._waiting.append(item)
        is_about_to_run = isinstance(item, optim.Optimizer) or (
            type(item) is DataLoaderShard and not self._trainer.is_in_train
        )
        if self._has_started or is_about_to_run:
            self.start()

    def prepare_model(self, model: nn.Module, *_: Any, **__: Any) -> nn.Module:
        self.take(model)
        self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: optim.Optimizer, device_placement: Any = None) -> Any:
        wrapped = super().prepare_optimizer(optimizer, device_placement=False)
        self.take(wrapped.optimizer)
        return wrapped

    def prepare_data_loader(self, data_loader: DataLoader[Any], *_: Any, **__: Any) -> Any:
        """Accelerate's loader decides the order and the last batch's weight, as in one process."""
        self.take(loader := super().prepare_data_loader(data_loader, device_placement=False))
        return loader

    def backward(self, loss: Tensor, **options: Any) -> None:
        self.engine.backward(loss, **options)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return self.engine.no_sync()

    def autocast(self, autocast_handler: Any = None) -> AbstractContextManager[Any]:
        return self.engine.autocast()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        return self.engine.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        self.engine.clip_grad_value_(parameters, clip_value)

    def gather(self, tensor: Any) -> Any:
        return self.engine.gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if (loader := self.gradient_state.active_dataloader) is not None:
            is_stream = isinstance(loader.dataset, IterableDataset)
            if self._dispatches or (self._dispatches is None and is_stream):
                # The dispatcher knows the size of the last batch by having seen it.
                loader.remainder = loader.base_dataloader.rows
        return super().gather_for_metrics(self.gather(input_data), use_gather_object)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        return self.engine.get_state_dict(model)

    def wait_for_everyone(self) -> None:
        self.engine.wait_for_everyone()

    def end_training(self) -> None:
        self.engine.close()

    @property
    def mixed_precision(self) -> str:
        return self.engine.precision.dtype.replace("fp32", "no")

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.engine.step_was_skipped
