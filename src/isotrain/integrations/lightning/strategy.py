"""The strategy. Lightning takes the job for one process, and only the rank stays true."""

import functools
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch import Tensor
from torch.utils.data import DataLoader

from isotrain import pytree
from isotrain.checkpoint.agreement import on_main
from isotrain.engine import Engine
from isotrain.errors import InputError, IsotrainError
from isotrain.formats.files import locate
from isotrain.formats.remote import RemotePath
from isotrain.integrations.engines import announce, any_terminated, check_versions, engine_for
from isotrain.integrations.lightning import checkpoints
from isotrain.integrations.lightning.loader import TrainingLoader
from isotrain.layout import Layout
from isotrain.planner.auto import NoBatch
from isotrain.runtime.job import Job, join
from isotrain.torch_internals import without_modes

T = TypeVar("T")


class IsotrainStrategy(ParallelStrategy):
    """Runs a Lightning `Trainer` on an Engine. Start the script with `isotrain launch`.

    Args:
        layout: As for the Engine. By default it comes from the launcher.
        state_dict_type: With "full", a checkpoint is Lightning's usual file, which the main
            process gathers. With "sharded" it is a folder, in which each rank writes its part.
        sample: A global batch of the module's own arguments, for `layout="auto"` to plan with.
        plan: As for `engine.prepare`.
        **options: The Engine's other arguments, such as `exact_random`.

    Examples:
        >>> trainer = lightning.Trainer(strategy=IsotrainStrategy("zero=3"), max_epochs=3)
        >>> trainer.fit(module, loader)
    """

    strategy_name = "isotrain"
    world_size = 1
    parallel_devices: list[torch.device]

    def __init__(
        self,
        layout: Layout | str | None = None,
        *,
        state_dict_type: Literal["full", "sharded"] = "full",
        sample: Any = None,
        plan: dict[str, str] | None = None,
        **options: Any,
    ) -> None:
        if state_dict_type not in ("full", "sharded"):
            raise InputError(f"state_dict_type={state_dict_type!r}: give 'full' or 'sharded'.")
        super().__init__()
        check_versions("lightning")
        self._options = {"layout": None if layout is None else Layout.parse(layout), **options}
        self._is_sharded, self._sample, self._plan = state_dict_type == "sharded", sample, plan
        self._engine: Engine | None = None
        # The sharded checkpoint that is being loaded.
        self._folder: Path | None = None
        self._handler: Callable[..., Any] | None = None
        self._is_terminated = False

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise IsotrainError("The Engine is made when the Trainer starts to fit or evaluate.")
        return self._engine

    # The ranks.

    def set_world_ranks(self) -> None:
        """The Trainer has chosen its accelerator and its devices."""
        asked = self.parallel_devices
        self._job: Job = join(self._options.get("timeout"), cpu=asked[0].type == "cpu")
        if len(asked) not in (1, self._job.local_size, self.accelerator.auto_device_count()):
            raise InputError(
                f"The Trainer has devices={len(asked)}, but this host runs {self._job.local_size} "
                f"of the job's processes. Leave it out, and use isotrain launch -n {len(asked)}."
            )
        self.parallel_devices, self.num_nodes = [self._job.device], 1
        rank_zero_only.rank = self._job.rank

    @property
    def root_device(self) -> torch.device:
        return self._job.device

    @property
    def global_rank(self) -> int:
        return self._job.rank

    @property
    def local_rank(self) -> int:
        return self._job.local_rank

    def barrier(self, name: str | None = None) -> None:
        self._job.barrier() if self._engine is None else self._engine.wait_for_everyone()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._from_each_rank(obj)[src]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._from_each_rank(bool(decision))
        return min(decisions) if all else max(decisions)

    def _from_each_rank(self, value: T) -> list[T]:
        self.barrier()
        return self._job.gather_objects(value)

    def reduce(self, tensor: T, group: Any = None, reduce_op: Any = "mean") -> T:
        """Each rank has the global batch's value already."""
        return tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self.engine.gather(tensor)

    # Training.

    def setup_environment(self) -> None:
        super().setup_environment()
        options = {"cpu": self.root_device.type == "cpu", **self._options}
        if type(self.precision_plugin) is not Precision:
            if options.get("precision"):
                raise InputError("Give precision to the Trainer or to its strategy, not to both.")
            options["precision"] = "fp32"
        self._engine = engine_for(self.lightning_module, options)
        warnings.filterwarnings("ignore", r"It is recommended to use `self\.log\(.*sync_dist=True")

    def model_to_device(self) -> None:
        """The Engine moves only this rank's part."""

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        engine, module, is_fitting = self.engine, self.lightning_module, trainer.state.fn == "fit"
        optimizers = self.optimizers if is_fitting else []
        try:
            self._prepare(*optimizers)
        except NoBatch:
            loop = trainer.fit_loop if is_fitting else trainer._active_loop
            found = pytree.leaves(loop._data_source.dataloader())
            self._prepare(*optimizers, *(x for x in found if isinstance(x, DataLoader)))
        # For `module.device`, and the states of its metrics.
        module.to(engine.device)
        if is_fitting:
            announce(engine, "A loader's batch_size")
        elif self._folder is not None:
            engine.load_weights(module, self._folder, module.strict_loading)
            self._folder = None

    def _prepare(self, *more: Any) -> None:
        """With the module, since `auto` plans in the Engine's first call."""
        plan = None if self.engine.checkpointer.models else self._plan
        self.engine.prepare(self.lightning_module, *more, plan=plan, sample=self._sample)

    def process_dataloader(self, dataloader: object) -> object:
        """What is no DataLoader is read by every rank, and sharded where it enters the model."""
        if not isinstance(dataloader, DataLoader):
            return dataloader
        # `configure_optimizers` may ask for the number of batches before `setup` is done.
        self._prepare(dataloader)
        trainer = self.lightning_module.trainer
        if trainer.training:
            return TrainingLoader(dataloader, self.engine, trainer.fit_loop)
        return self.engine.prepare(dataloader)

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return self.engine.no_sync()

    def _in_precision(self, step: str, *args: Any, **kwargs: Any) -> Any:
        with self.engine.autocast():
            return getattr(super(), step)(*args, **kwargs)

    training_step = functools.partialmethod(_in_precision, "training_step")
    validation_step = functools.partialmethod(_in_precision, "validation_step")
    test_step = functools.partialmethod(_in_precision, "test_step")

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.engine.gather(self._in_precision("predict_step", *args, **kwargs))

    def on_train_start(self) -> None:
        """Lightning's handler of SIGTERM would stop each rank at a batch of its own."""
        if threading.current_thread() is threading.main_thread():
            # The Trainer puts the earlier handler back when it ends.
            own = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_terminated", True))
            self._handler, self._is_terminated = own if callable(own) else None, False

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        ends_step = not self.lightning_module.trainer.fit_loop._should_accumulate()
        if ends_step and any_terminated(self.engine, self._is_terminated) and self._handler:
            self._handler(signal.SIGTERM, None)

    def teardown(self) -> None:
        """The module stays where it is, as it may be sharded."""
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # Checkpoints.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        engine = self.engine
        # A logger numbers its folder by what it finds, which may differ between the ranks.
        path = locate(self.broadcast(filepath))
        checkpoint = checkpoints.with_own_state(checkpoint, engine)
        if self._is_sharded:
            if storage_options is not None:
                raise InputError("A sharded checkpoint takes no storage_options.")
            checkpoints.save_folder(
                checkpoint, path, engine, self.lightning_module, self.optimizers
            )
        else:
            io = self.checkpoint_io
            write = functools.partial(io.save_checkpoint, storage_options=storage_options)
            checkpoints.save_file(checkpoint, path, engine, write)

    def remove_checkpoint(self, filepath: Any) -> None:
        path = locate(filepath)
        is_ours = self._is_sharded or isinstance(path, RemotePath)
        remove = checkpoints.remove if is_ours else self.checkpoint_io.remove_checkpoint
        on_main(self.engine.mesh.host_world, f"Deleting {path}", lambda: remove(path))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        path = locate(checkpoint_path)
        self._folder = path if path.is_dir() else None
        if self._folder is None and not isinstance(path, RemotePath):
            return super().load_checkpoint(checkpoint_path, weights_only)
        return checkpoints.read(path)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        """A sharded checkpoint waits for the layout, so that each rank reads only its part."""
        if self._folder is None:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        engine, module = self.engine, self.lightning_module
        if self._folder is None:
            for optimizer, state in zip(
                self.optimizers, checkpoint["optimizer_states"], strict=True
            ):
                optimizer.load_state_dict(state)
        else:
            with without_modes(), engine.checkpointer.covering([module], self.optimizers):
                engine.checkpointer.load(self._folder)
            self._folder = None
        checkpoints.restore_own_state(checkpoint, engine, module.trainer.fit_loop)
