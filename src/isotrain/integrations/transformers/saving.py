"""The methods of `Trainer` that save and resume, for weights and state that may be sharded.

The data's position, the scheduler, the generators and the callbacks stay the Trainer's business.
"""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME, Trainer
from transformers.trainer_callback import ExportableState
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from isotrain.checkpoint.agreement import on_each, on_main
from isotrain.checkpoint.preemption import EXIT_STATUS, Preemption
from isotrain.errors import InputError
from isotrain.formats.files import locate
from isotrain.formats.remote import RemotePath
from isotrain.formats.staging import move_in
from isotrain.integrations.engines import any_terminated
from isotrain.integrations.transformers import checkpoints
from isotrain.rng import generators
from isotrain.torch_internals import without_modes

T = TypeVar("T")


class SavingTrainer(Trainer):
    # Where the run resumes from. The Trainer is shown a local copy of a store's small files.
    _source: Path
    _has_weights_to_load = False
    control: Any
    _preemption: Preemption | None = None

    def train(self, resume_from_checkpoint: Any = None, *given: Any, **named: Any) -> Any:
        with ExitStack() as stack:
            if resume_from_checkpoint:
                self._source = self._checkpoint_for(resume_from_checkpoint)
                resume_from_checkpoint = stack.enter_context(self._local_copy(self._source))
            stack.enter_context(self._hearing_sigterm())
            return super().train(resume_from_checkpoint, *given, **named)

    def _on_main(self, doing: str, work: Callable[[], T]) -> T:
        self.engine.mesh.rollcall.meet(doing)
        return on_main(self.engine.mesh.host_world, doing, work)

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(SavingTrainer, method)

    def _refuse_what_needs_a_disk(self) -> None:
        loads_best = self.args.load_best_model_at_end and self._overrides("_load_best_model")
        if loads_best or self.args.push_to_hub:
            raise InputError(
                f"With {'load_best_model_at_end' if loads_best else 'push_to_hub'}, "
                f"{type(self).__name__} reads its checkpoints from a disk. Leave that out, or give "
                "a folder as output_dir."
            )

    # Saving.

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        folder = locate(output_dir or self.args.output_dir)
        with self._main_folder(folder) as local:
            # A subclass's own way of saving may read sharded weights, so every rank takes it.
            self._save(local if self._overrides("_save") else str(folder))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    @contextmanager
    def _main_folder(self, folder: Path) -> Iterator[str]:
        """A folder on a disk for each rank. The main process's files end up in `folder`."""
        is_direct = self.engine.is_main_process and not isinstance(folder, RemotePath)
        with tempfile.TemporaryDirectory(prefix="isotrain-") as temporary:
            yield str(folder) if is_direct else temporary
            self._on_main(
                f"Saving {folder}", lambda: is_direct or move_in(Path(temporary), folder, ())
            )

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        if state_dict is not None:
            super()._save(output_dir, state_dict)
            return
        # The ranks must name one folder, though each may have been given its own.
        folder = self._on_main("save_model", lambda: locate(output_dir or self.args.output_dir))
        self.engine.save_model(self.model, folder)
        processor = self.processing_class
        processor = (
            getattr(self.data_collator, "tokenizer", None) if processor is None else processor
        )
        with self._main_folder(folder) as local:
            if self.engine.is_main_process:
                if processor is not None:
                    processor.save_pretrained(local)
                torch.save(self.args, Path(local, TRAINING_ARGS_NAME))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, state, root = self.args, self.state, locate(self._get_output_dir(trial))
        folder = root / f"checkpoint-{state.global_step}"
        self.store_flos()

        def begin() -> tuple[Path, bool]:
            return checkpoints.begin(folder), best == folder or best in checkpoints.whole_ones(root)

        def commit() -> None:
            text = json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"
            checkpoints.commit(draft, folder, text.encode())
            checkpoints.prune(root, args.save_total_limit, folder, state.best_model_checkpoint)

        best = root / f"checkpoint-{state.best_global_step}"
        draft, has_best = self._on_main(f"Saving {folder}", begin)
        self.save_model(str(draft), _internal_call=True)
        if not args.save_only_model:
            self._save_optimizer_and_scheduler(str(draft))
            with self._main_folder(draft) as local:
                self._save_rng_state(local)
        if has_best:
            state.best_model_checkpoint = f"{self._get_output_dir(trial).rstrip('/')}/{best.name}"
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                saved = state.stateful_callbacks.get(name := type(callback).__name__)
                new = callback.state()
                state.stateful_callbacks[name] = [*saved, new] if isinstance(saved, list) else new
        self._on_main(f"Saving {folder}", commit)
        if args.push_to_hub:
            self._push_from_checkpoint(str(folder))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder, checkpointer = locate(output_dir), self.engine.checkpointer
        with without_modes(), checkpointer.covering([], [self.optimizer.optimizer]):
            checkpointer.save_to(folder / checkpoints.ENGINE_STATE, self.state.global_step)
        with self._main_folder(folder) as local:
            torch.save(self.lr_scheduler.state_dict(), Path(local, SCHEDULER_NAME))

    # SIGTERM.

    @contextmanager
    def _hearing_sigterm(self) -> Iterator[None]:
        # Its timers would stop each rank at a step of its own.
        self.remove_callback(JITCheckpointCallback)
        if self.args.save_strategy == "no" and not self.args.enable_jit_checkpoint:
            yield
            return
        self._preemption = preemption = Preemption(self.engine.mesh.phase)
        preemption.listen(speaks=self.engine.is_main_process)
        try:
            yield
        finally:
            preemption.stop()
            self._preemption = None

    def _maybe_log_save_evaluate(self, *given: Any, **named: Any) -> None:
        super()._maybe_log_save_evaluate(*given, **named)
        preemption = self._preemption
        if preemption is None or not any_terminated(self.engine, preemption.requested):
            return
        if not preemption.has_saved:
            preemption.saving = True
            self._save_checkpoint(self.model, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            preemption.has_saved = True
        if not self.args.enable_jit_checkpoint:
            raise SystemExit(EXIT_STATUS)
        self.control.should_training_stop = True

    # Resuming.

    def _checkpoint_for(self, wanted: Any) -> Path:
        def find() -> Path:
            if wanted is True:
                if found := checkpoints.whole_ones(locate(self.args.output_dir)):
                    return found[-1]
                raise InputError(
                    f"No valid checkpoint found in output directory ({self.args.output_dir})"
                )
            if not (locate(wanted) / checkpoints.TRAINER_STATE).is_file():
                raise InputError(
                    f"{wanted} has no {checkpoints.TRAINER_STATE}, so it is no whole checkpoint. "
                    "Pass resume_from_checkpoint=True for the newest that is."
                )
            return locate(wanted)

        return self._on_main("Finding the checkpoint", find)

    @contextmanager
    def _local_copy(self, folder: Path) -> Iterator[str]:
        if not isinstance(folder, RemotePath):
            yield str(folder)
            return
        reads_weights = self._overrides("_load_from_checkpoint")
        with tempfile.TemporaryDirectory(prefix="isotrain-") as copy:
            on_each(
                self.engine.mesh.host_world,
                f"Loading {folder}",
                lambda: checkpoints.download(folder, Path(copy), reads_weights),
            )
            yield copy

    def _init_training_state(self, *given: Any, **named: Any) -> Any:
        progress = super()._init_training_state(*given, **named)
        best = locate(self.args.output_dir) / f"checkpoint-{self.state.best_global_step}"
        # The Trainer has looked for it on the disk.
        if isinstance(best, RemotePath) and self._on_main(f"Finding {best}", best.exists):
            self.state.best_model_checkpoint = str(best)
        return progress

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights wait for the layout, so that each rank reads only its part."""
        self._has_weights_to_load = True

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        engine, state = self.engine, self._source / checkpoints.ENGINE_STATE
        if self._has_weights_to_load:
            self._has_weights_to_load = False
            engine.load_weights(self.model, self._source)
        if not self._on_main(f"Finding {state}", state.exists):
            # The checkpoint of a Trainer without isotrain, or one with the model only.
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # The Trainer restores the generators later, once its sampler has drawn the same order.
        with (
            without_modes(),
            generators.forked(generators.all_generators(engine.device)),
            engine.checkpointer.covering([], [self.optimizer.optimizer]),
        ):
            engine.checkpointer.load(state)
        scheduler = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
        self.lr_scheduler.load_state_dict(scheduler)

    def _load_scaler(self, checkpoint: str) -> None:
        """The loss scale is in the Engine's state."""

    def _load_best_model(self) -> None:
        self.engine.load_weights(self.model, self.state.best_model_checkpoint)
        self.engine.wait_for_everyone()
