"""The facade: the few calls that a training loop makes."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, overload
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn, optim
from torch.utils.data import DataLoader

from isotrain import checkpoint, environment, observer
from isotrain.batch.global_view.view import WholeState
from isotrain.batch.tracker import RowTracker, View
from isotrain.config import Config, Precision, load
from isotrain.errors import InputError, IsotrainError, WarnOnce
from isotrain.layout import Layout
from isotrain.loading.loader import PreparedLoader
from isotrain.parallel.apply import Parallelism
from isotrain.parallel.data import clipping
from isotrain.parallel.micro_batches import LossFunction
from isotrain.parallel.model import ParallelModel
from isotrain.parallel.quantized import check_quantized
from isotrain.parallel.step import Step
from isotrain.precision.policy import Policy
from isotrain.runtime.job import join
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.state import Stateful
from isotrain.torch_internals import uncompiled, without_modes
from isotrain.tracking import Trackers

if TYPE_CHECKING:
    from isotrain.planner import Prediction

T = TypeVar("T")
Plan = Mapping[str, str]
StrPath = str | PathLike[str]


class Engine:
    """Runs one training loop in any layout, with the numbers of one process.

    An argument beats the launcher's flags, which beat the config file. Every rank makes every call.

    Args:
        layout: How the processes share the work: a `Layout`, text such as `"tp=2,zero=3"`, or
            `"auto"`. By default every process is a data-parallel rank.
        precision: A `Precision`, or text such as `"bf16"`. By default `"fp32"`.
        config: A config file of isotrain, Accelerate, DeepSpeed or Colossal-AI.
        exact_random: Make dropout and augmentation the same in every layout.
        compile: Run `torch.compile` on each block of each prepared model.
        fuse: Whether layers get fused kernels. By default they do, except in one plain process.
        memory: What each rank may use under `layout="auto"`, in bytes or as in `"40GiB"`.
        cpu: Stay on the CPU where there is a GPU.
        timeout: Seconds to wait for a slow rank. By default 1800.
        log_with: The trackers for `log`: names such as `"wandb"`, `Tracker` objects, or a list.
        log_dir: The trackers' folder.
        global_batch: With False, the ranks' losses are averaged and BatchNorm and the generators
            are left alone, as under DDP. `isotrain.accelerate` uses that.
        view: With `"global"` the loop sees the whole batch, so that any loss is exact. With
            `"local"` it sees this rank's rows, and must call `engine.backward`.

    Examples:
        >>> engine = Engine(view="global")
        >>> model, optimizer, loader = engine.prepare(model, optimizer, loader)
        >>> for batch in loader:
        ...     model(**batch).loss.backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
    """

    def __init__(
        self,
        layout: Layout | str | None = None,
        precision: Precision | str | None = None,
        *,
        config: Config | StrPath | None = None,
        exact_random: bool = False,
        compile: bool = False,
        fuse: bool | None = None,
        memory: int | str | None = None,
        cpu: bool = False,
        timeout: float | None = None,
        log_with: Any = None,
        log_dir: StrPath | None = None,
        global_batch: bool = True,
        view: View = "local",
    ) -> None:
        if view not in ("local", "global"):
            raise InputError(f"view={view!r} is not valid: give 'local' or 'global'.")
        if view == "global" and not global_batch:
            raise InputError("view='global' shows one global batch. Leave out global_batch=False.")
        self._view = view
        self._observer = observer.current()
        chosen = self._observer.settings({"layout": layout, "exact_random": exact_random})
        layout, exact_random = chosen["layout"], chosen["exact_random"]
        self.config = load(Path(config) if isinstance(config, PathLike) else config)
        given = _first(layout, environment.setting("layout"), self.config.layout, Layout())
        self.precision = Precision.parse(
            _first(precision, environment.setting("precision"), self.config.precision, "fp32")
        )
        asked = Layout.parse(given)
        if memory is not None and not asked.auto:
            raise InputError("memory= is the limit for layout='auto'. Use that, or leave it out.")
        self._memory, self._undecided = memory, asked.auto
        self.has_global_batch = global_batch
        self._exact_random = exact_random or self.config.exact_random
        self._compile = compile or environment.switch("compile") or self.config.compile
        self._fuse = _first(fuse, environment.switch("fuse"))
        self._warn = WarnOnce()
        # By what was passed in. A loader that the script drops is not kept.
        self._prepared: dict[int, Any] = {}
        self._loaders: WeakKeyDictionary[Any, PreparedLoader] = WeakKeyDictionary()
        self._own_loaders: WeakKeyDictionary[PreparedLoader, None] = WeakKeyDictionary()
        self._registered: list[Stateful] = []
        self._plan: Plan | None = None
        self.is_closed = False
        with without_modes():
            self._job = join(_first(timeout, self.config.timeout), cpu or self.config.cpu)
            self._job.users.add(self)
            # Until `prepare` has seen the model, `auto` runs as plain data parallelism.
            self._lay_out(Layout() if asked.auto else asked)
            if global_batch:
                # An unseeded script must still split its data alike on every rank.
                self._step.tracker.randomness.align(self.mesh.host_world, everything=True)
        self._trackers = Trackers(
            _first(log_with, self.config.log_with),
            _first(log_dir, self.config.log_dir),
            self.is_main_process,
        )
        if self.is_main_process:
            self.config.announce(loop_is_applied=not global_batch)
        self._observer.on_engine(self, lambda call: self._open.reduced_gradients(call))
        self._step.follow_rows()

    def _lay_out(self, layout: Layout) -> None:
        self.mesh = Mesh(self._job, layout.resolve(self._job.size))
        tracker = RowTracker(
            self.mesh, self._warn, self.has_global_batch, self._exact_random, self._view
        )
        self._policy = Policy(self.precision, self.mesh, self._warn)
        self.checkpointer = checkpoint.Checkpointer(self.mesh, self._observer.is_trial)
        self._step = Step(tracker, self._policy, self.checkpointer, self._observer)
        self._parallelism = Parallelism(self._step, self._compile, self._fuse)
        self.checkpointer.register("random", tracker.randomness)
        if self._policy.loss_scale is not None:
            self.checkpointer.register("precision", cast(Stateful, self._policy))
        for item in self._registered:
            self._register(item)

    def _register(self, item: Stateful) -> None:
        view = self._step.view
        self.checkpointer.register("object", WholeState(view, item) if view else item)

    def close(self) -> None:
        """Finish any save, and undo what the Engine did to the process, models and optimizers.

        What is whole on every rank stays usable. Take what you need of sharded weights and state
        first. Every rank calls it; `with Engine() as engine:` does.

        Examples:
            >>> weights = engine.get_state_dict(model)
            >>> engine.close()
        """
        self._close(together=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception, the other ranks may never come.
        self._close(together=kind is None)

    def _close(self, together: bool) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._step.close()
        with without_modes(), ExitStack() as stack:
            stack.callback(self._job.release if together else self._job.users.discard, self)
            for table in (self._prepared, self._loaders, self._registered):
                stack.callback(table.clear)
            stack.callback(self._trackers.close)
            stack.callback(self._parallelism.close)
            stack.callback(self.checkpointer.close)
            if together:
                self.mesh.rollcall.meet("close")

    @property
    def _open(self) -> Step:
        if self.is_closed:
            raise IsotrainError("This Engine is closed. Make a new one.")
        return self._step

    @property
    def device(self) -> torch.device:
        """This rank's device, on which prepared models and batches are."""
        return self._job.device

    @property
    def layout(self) -> Layout:
        """The layout in force. A `zero` that was left out is filled in by the first optimizer."""
        layout, optimizers = self.mesh.layout, self._step.optimizers
        if layout.zero is None and optimizers:
            return dataclasses.replace(layout, zero=int(optimizers[0].shards))
        return layout

    @property
    def process_index(self) -> int:
        """This process's rank in the job, from 0."""
        return self._job.rank

    @property
    def num_processes(self) -> int:
        """The world size: the number of processes on all hosts."""
        return self._job.size

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0 of the job."""
        return self._job.rank == 0

    @property
    def is_local_main_process(self) -> bool:
        """Whether this is the first rank of its host."""
        return self._job.local_rank == 0

    @property
    def step(self) -> int:
        """The steps that the first prepared optimizer has taken."""
        return self.mesh.phase.step

    @step.setter
    def step(self, value: int) -> None:
        self.mesh.phase.step = value

    @overload
    def prepare(self, only: T, /, *, plan: Plan | None = None, sample: Any = None) -> T: ...

    @overload
    def prepare(self, *objects: Any, plan: Plan | None = None, sample: Any = None) -> Any: ...

    def prepare(self, *objects: Any, plan: Plan | None = None, sample: Any = None) -> Any:
        """Put models, optimizers, loaders and schedulers into the layout.

        Models and optimizers are changed in place, and get no wrapper. A loader's `batch_size` is
        the global batch. The loader that is returned also has `epoch`, its finished passes, and
        `rows`, the size of its latest batch.

        Args:
            *objects: Any of the four kinds, in any order. More may follow in later calls.
            plan: Roles by name pattern, such as `{"head": "replicated"}`, in place of those that
                tensor parallelism infers.
            sample: A global batch for `layout="auto"` to plan with, where the loader is a stream.

        Returns:
            The objects in the same order, or the only one by itself.

        Examples:
            >>> model, optimizer, loader = engine.prepare(model, optimizer, loader)
        """
        new = [item for item in objects if item is not None and self._known(item) is None]
        if plan and not any(isinstance(item, nn.Module) for item in new):
            raise InputError("plan= describes a model, but this call to prepare has no new one.")
        with without_modes():
            self._open.mesh.rollcall.meet(
                f"prepare({', '.join(type(item).__name__ for item in new)})"
            )
            self._plan = plan or self._plan
            if self._undecided and new:
                self._choose_layout(new, sample)
            # Models first: an optimizer needs to know where its parameters went.
            for item in sorted(new, key=lambda item: not isinstance(item, nn.Module)):
                if self._known(item) is None:
                    self._prepare(item, plan)
        self._step.follow_rows()
        results = tuple(map(self._known, objects))
        return results[0] if len(results) == 1 else results

    def _known(self, item: Any) -> Any:
        """What `prepare` has made of an item, if anything."""
        if isinstance(item, DataLoader):
            return item if item in self._own_loaders else self._loaders.get(item)
        return self._prepared.get(id(item))

    def _choose_layout(self, objects: list[Any], sample: Any) -> None:
        from isotrain import planner

        models, optimizers, loaders = _by_kind(objects)
        if not models:
            raise InputError(
                "layout='auto' is chosen in the first call to prepare, which has no model. Pass "
                "the model, the optimizer and the loader in one call."
            )
        for model in models:
            check_quantized(model, Layout.parse("auto"))
        options = {"memory": self._memory, "plan": self._plan, "sample": sample}
        choice = planner.choose_layout(
            self._job, models, optimizers, loaders, self.precision, fuses=self._fuse, **options
        )
        self.print(choice.reason)
        self._lay_out(choice.layout)
        self._undecided = False

    def cost(self, sample: Any = None) -> Prediction:
        """The predicted time and memory of one step in this layout, for what has been prepared.

        Args:
            sample: A global batch, if no loader over a data set with indexes has been prepared.

        Examples:
            >>> cost = engine.cost(batch)
            >>> print(cost.seconds, cost.peak_bytes)
        """
        from isotrain import planner

        kinds = _by_kind(
            [*self._prepared.values(), *(loader.original for loader in self._own_loaders)]
        )
        with without_modes():
            return planner.predict(
                self._job,
                self.layout,
                *kinds,
                self.precision,
                plan=self._plan,
                sample=sample,
                fuses=self._fuse,
            )

    def _prepare(self, item: Any, plan: Plan | None) -> None:
        if isinstance(item, DataLoader):
            self._loaders[item] = loader = PreparedLoader(item, self._step)
            self._own_loaders[loader] = None
            self.checkpointer.register("loader", loader.entry)
            return
        if isinstance(item, nn.Module):
            if not any(uncompiled(item) is model.module for model in self._step.models):
                self.checkpointer.models.append(self._parallelism.add_model(uncompiled(item), plan))
        elif isinstance(item, optim.Optimizer):
            self.checkpointer.optimizers.append(self._parallelism.add_optimizer(item))
        elif hasattr(item, "optimizer") and hasattr(item, "state_dict"):
            self.checkpointer.register("scheduler", item)
        else:
            raise InputError(
                f"prepare takes models, optimizers, DataLoaders and schedulers, not a "
                f"{type(item).__name__}. Wrap data in a DataLoader, and pass other state to "
                "register_for_checkpointing."
            )
        self._prepared[id(item)] = item

    def backward(self, loss: Tensor, weight: Tensor | float | None = None, **kwargs: Any) -> Tensor:
        """Add the gradient of the global batch's loss to the weights' gradients.

        In the global view, `loss.backward()` does the same.

        Args:
            loss: A tensor with one element.
            weight: In the local view, declares that `loss` is a mean over so many things on this
                rank.
            **kwargs: As for `Tensor.backward`, such as `retain_graph`.

        Returns:
            The global batch's loss, detached.

        Examples:
            >>> loss = engine.backward(model(**batch).loss)
        """
        return self._open.backward(loss, weight, **kwargs)

    def forward_backward(self, loss_fn: LossFunction, batch: Any) -> Tensor:
        """Run both passes for each of the layout's micro-batches, in its pipeline's schedule.

        Args:
            loss_fn: Takes a micro-batch, and returns its loss, or a pair of the loss and its
                `weight`. It may be called twice for one micro-batch, so it should have no side
                effects.
            batch: What a prepared loader gave.

        Returns:
            The global batch's loss, detached.

        Examples:
            >>> loss = engine.forward_backward(lambda part: model(**part).loss, batch)
        """
        return self._open.forward_backward(loss_fn, batch)

    @contextmanager
    def no_sync(self, model: nn.Module | None = None) -> Iterator[None]:
        """Put off the reduction of gradients, as in DDP. It saves traffic, and changes no result.

        With `zero` 2 or 3, or with `pp`, gradients are still reduced at once.

        Args:
            model: Taken as Accelerate takes it. The block holds for all prepared models.

        Examples:
            >>> with engine.no_sync():
            ...     engine.backward(model(**batch).loss / 2)
            >>> engine.backward(model(**batch).loss / 2)
        """
        with self.mesh.phase.during(syncs_gradients=False):
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision that models run in, for code outside them.

        Examples:
            >>> with engine.autocast():
            ...     scores = x @ x.mT
        """
        return self._policy.autocast()

    @property
    def loss_scale(self) -> float:
        """What fp16 multiplies the loss by; 1 in other precisions."""
        return self._policy.scaler.value if self._policy.scaler else 1.0

    @property
    def step_was_skipped(self) -> bool:
        """Whether an overflow under fp16 made the latest optimizer step do nothing."""
        return self._policy.step_was_skipped

    def clip_grad_norm_(
        self,
        parameters: Tensor | Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> Tensor:
        """As in torch, over the whole gradient, however it is sharded.

        Args:
            parameters: Those whose gradients are clipped together.
            max_norm: The largest norm that is left as it is.
            norm_type: The order of the norm, which may be infinite.
            error_if_nonfinite: Raise if the norm is infinite or NaN.

        Returns:
            The norm before clipping.

        Examples:
            >>> norm = engine.clip_grad_norm_(model.parameters(), 1.0)
        """
        listed = self._before_clipping(parameters)
        if self._step.reducer is None:
            norm = nn.utils.clip_grad_norm_(listed, max_norm, norm_type, error_if_nonfinite)
        else:
            with self._open.reduced_gradients("clip_grad_norm_", listed):
                norm = clipping.clip_norm(listed, max_norm, float(norm_type), error_if_nonfinite)
        self._observer.on_norm(norm)
        return norm

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        """As in torch, over the whole gradient.

        Args:
            parameters: Those whose gradients are clipped.
            clip_value: Each element is kept between this and its negative.

        Examples:
            >>> engine.backward(model(**batch).loss)
            >>> engine.clip_grad_value_(model.parameters(), 0.5)
        """
        listed = self._before_clipping(parameters)
        with self._open.reduced_gradients("clip_grad_value_"):
            clipping.clip_value(listed, clip_value)

    def _before_clipping(self, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._observer.on_gradients(listed)
        return listed

    def gather(self, value: T) -> T:
        """The global batch's rows, in order, once each. Gradients flow back through it.

        The local view needs this for metrics and in-batch negatives. In the global view it only
        turns shards into plain tensors.

        Args:
            value: A tensor, a list of objects, or a nest of both. A sum or a mean over rows, such
                as an evaluation loss, comes back as its value over the global batch.

        Examples:
            >>> guesses = engine.gather(model(**batch).logits.argmax(-1))
        """
        step = self._open
        step.checkpointer.in_pause()
        gathered: T = step.view.whole(value) if step.view else step.tracker.gather(value)
        return gathered

    def get_state_dict(self, model: nn.Module) -> dict[str, Tensor]:
        """Whole tensors on the CPU, on the main process; elsewhere an empty dict.

        Args:
            model: A prepared model, or a part of one.

        Examples:
            >>> weights = engine.get_state_dict(model)
            >>> if engine.is_main_process:
            ...     torch.save(weights, "weights.pt")
        """
        with without_modes():
            return checkpoint.whole_state_dict(self._model(model), self.mesh)

    def save_model(self, model: nn.Module, dir: StrPath) -> None:
        """Write the weights as safetensors, in a folder that the model's own library opens.

        Args:
            model: Any module. Of a peft model, only the adapter is written.
            dir: A folder, or a URL in an object store. Older weights there are replaced.

        Examples:
            >>> engine.save_model(model, "out")
        """
        with without_modes():
            checkpoint.save_model(self._model(model), self.mesh, dir)

    def load_weights(self, model: nn.Module, path: StrPath, strict: bool = True) -> list[str]:
        """Fill a model with weights, of which each rank reads only its part.

        Args:
            model: Any module, also one on the meta device. It is prepared first, if need be.
            path: A file, a folder in any supported format, a URL, or a name on the Hub.
            strict: With False, weights that the source lacks keep their values, and tensors that
                the model has no place for are ignored.

        Returns:
            The names of the weights that the source lacks.

        Examples:
            >>> engine.save_model(model, "out")
            >>> engine.load_weights(model, "out")
            []
        """
        self.prepare(model)
        with without_modes():
            return checkpoint.load_weights(self._model(model), self.mesh, path, strict=strict)

    def save_state(self, root: StrPath, keep: int | None = None, blocking: bool = True) -> Path:
        """Write a checkpoint of all that is prepared or registered, atomically.

        From then on, SIGTERM makes the job save under the same root and exit.

        Args:
            root: A folder, or a URL in an object store.
            keep: Afterwards, delete all but so many of the newest checkpoints. None keeps all.
            blocking: With False, return once the state is copied to host memory, and write it on a
                thread.

        Returns:
            The checkpoint's path, `root/step-NNNNNNNN`.

        Examples:
            >>> engine.save_state("run", keep=3).name
            'step-00000000'
        """
        with without_modes():
            return self.checkpointer.save(root, self.step, keep, blocking)

    def wait_for_save(self) -> None:
        """Wait for a save with `blocking=False`, and raise if it has failed.

        Examples:
            >>> engine.save_state("run", blocking=False)
            >>> engine.wait_for_save()
        """
        with without_modes():
            self.checkpointer.wait()

    def load_state(self, path: StrPath, missing_ok: bool = False) -> Path | None:
        """Resume all that is prepared or registered, from a checkpoint of any layout.

        Args:
            path: One checkpoint, or a root, of which the newest whole checkpoint is taken.
            missing_ok: Do nothing if there is no checkpoint yet, as at a run's first start.

        Returns:
            The checkpoint's path, or None if nothing was loaded.

        Examples:
            >>> engine.load_state("run", missing_ok=True)
        """
        with without_modes():
            self._open.adopt_loose_parameters()
            loaded = self.checkpointer.load(path, missing_ok)
        if loaded is not None and self.checkpointer.loaded_step is not None:
            self.step = self.checkpointer.loaded_step
        return loaded

    def register_for_checkpointing(self, *objects: Stateful) -> None:
        """Have `save_state` and `load_state` cover these objects too.

        Args:
            *objects: Each has `state_dict` and `load_state_dict`. They are matched by their order.

        Examples:
            >>> engine.register_for_checkpointing(ema)
        """
        for item in objects:
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise InputError(f"A {type(item).__name__} lacks state_dict or load_state_dict.")
        for item in objects:
            if self._known(item) is None and not any(item is old for old in self._registered):
                self._registered.append(item)
                self._register(item)

    def _model(self, model: nn.Module) -> ParallelModel:
        """A prepared model, a part of one, or one that is whole on every rank."""
        module = uncompiled(model)
        found = (prepared for prepared in self._open.models if prepared.module is module)
        return next(found, None) or ParallelModel(module, self.mesh, self._step.store)

    def print(self, *values: Any, **options: Any) -> None:
        """`print`, on the main process only. Every rank calls it, so that shards can be gathered.

        Args:
            *values: What to print.
            **options: As for `print`, such as `flush`.

        Examples:
            >>> engine.print(f"step {engine.step}: loss {loss.item():.2f}")
        """
        values = self._readable(values)
        if self.is_main_process:
            builtins.print(*values, **options)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Send values to the trackers, from the main process.

        Args:
            values: Numbers, tensors or text by name. A nested name becomes `outer/inner`.
            step: By default `engine.step`.

        Examples:
            >>> engine.log({"loss": loss, "eval": {"accuracy": 0.42}})
        """
        values = self._readable(values)
        self._observer.on_log(values)
        if not self._observer.is_trial:
            self._trackers.log(values, self.step if step is None else step)

    def _readable(self, values: T) -> T:
        """In the global view, with any shards of the batch gathered for the main process."""
        view = self._step.view
        return view.whole(values, only_rows=True) if view else values

    def wait_for_everyone(self) -> None:
        """A barrier. If a rank makes another call in its place, the error gives both lines.

        Examples:
            >>> engine.wait_for_everyone()
        """
        self.mesh.rollcall.meet("wait_for_everyone")
        self.checkpointer.in_pause()

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """The other ranks enter once the main process has left, say to find its downloads.

        Examples:
            >>> with engine.main_process_first():
            ...     Path("cache").mkdir(exist_ok=True)
        """
        if not self.is_main_process:
            self.mesh.rollcall.meet("main_process_first")
        yield
        if self.is_main_process:
            self.mesh.rollcall.meet("main_process_first")


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _by_kind(
    objects: Iterable[Any],
) -> tuple[list[nn.Module], list[optim.Optimizer], list[DataLoader[Any]]]:
    listed = list(objects)
    return (
        [uncompiled(item) for item in listed if isinstance(item, nn.Module)],
        [item for item in listed if isinstance(item, optim.Optimizer)],
        [item for item in listed if isinstance(item, DataLoader)],
    )
