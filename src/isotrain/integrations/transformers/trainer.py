"""`parallel`, and the methods of `Trainer` that it replaces for training."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from accelerate.data_loader import DataLoaderShard
from transformers.trainer import Trainer

from isotrain.engine import Engine
from isotrain.errors import InputError
from isotrain.formats.files import locate
from isotrain.formats.remote import RemotePath
from isotrain.integrations.engines import announce, check_versions, engine_for
from isotrain.integrations.transformers import one_process
from isotrain.integrations.transformers.accelerator import EngineAccelerator
from isotrain.integrations.transformers.saving import SavingTrainer

T = TypeVar("T", bound=type)

_OF_DDP = (
    "find_unused_parameters",
    "bucket_cap_mb",
    "broadcast_buffers",
    "static_graph",
    "backend",
)
_USUAL_TIMEOUT = 1800


def parallel(cls: T, layout: Any = None, **options: Any) -> T:
    """A subclass of a transformers `Trainer` class that runs on an Engine.

    Args:
        cls: `Trainer`, or any subclass, such as TRL's `SFTTrainer` or your own.
        layout: As for the Engine. By default it comes from the launcher.
        **options: The Engine's other arguments, such as `exact_random`.

    Examples:
        >>> trainer = parallel(SFTTrainer)(model=model, args=args, train_dataset=data)
        >>> trainer.train()
    """
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise InputError(f"parallel takes transformers' Trainer class or a subclass, not {cls!r}.")
    given = options | ({} if layout is None else {"layout": layout})
    # Directly above Trainer, so that the subclasses' own methods still run around ours.
    ours = () if issubclass(cls, EngineTrainer) else (EngineTrainer,)
    members: dict[str, Any] = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    members["_engine_options"] = getattr(cls, "_engine_options", {}) | given
    if method := getattr(cls, "_precompute_ref_logps", None):
        members[method.__name__] = _writing_on_every_rank(method)
    return cast(T, type(cls.__name__, ours if cls is Trainer else (cls, *ours), members))


def _writing_on_every_rank(method: Callable[..., Any]) -> Callable[..., Any]:
    """TRL's main process writes a cache for all, but each keeps a data set in memory apart."""

    @functools.wraps(method)
    def run(trainer: Any, *given: Any, **named: Any) -> Any:
        trainer.accelerator.is_main_process = True
        try:
            return method(trainer, *given, **named)
        finally:
            trainer.accelerator.is_main_process = trainer.engine.is_main_process

    return run


def make_all_parallel() -> None:
    """From now on, making any kind of `Trainer` makes its `parallel` subclass."""
    subclass_of = functools.cache(parallel)
    Trainer.__new__ = lambda cls, *_, **__: object.__new__(subclass_of(cls))


class EngineTrainer(SavingTrainer):
    _engine_options: dict[str, Any]
    accelerator: Any
    # The Trainer sets it only after it has made its Accelerator.
    is_in_train = False

    @property
    def engine(self) -> Engine:
        engine: Engine = self.accelerator.engine
        return engine

    def create_accelerator_and_postprocess(self) -> None:
        args, packages = self.args, {c.__module__.partition(".")[0] for c in type(self).__mro__}
        check_versions("accelerate", *sorted(packages))
        _refuse_what_cannot_be_exact(args, self.model, "sentence_transformers" in packages)
        if isinstance(locate(args.output_dir), RemotePath):
            self._refuse_what_needs_a_disk()
        args._setup_devices = one_process.take_over(args)
        if module := sys.modules.get("sentence_transformers.util.distributed"):
            # Its evaluators and `gather_across_devices` ask torch for the ranks.
            vars(module)["is_dist_initialized"] = lambda: False
        super().create_accelerator_and_postprocess()
        self._stock_accelerator = self.accelerator
        self._make_engine()

    def _build_accelerator_args(self, **given: Any) -> dict[str, Any]:
        return given | {"mixed_precision": "no"}

    def _make_engine(self) -> None:
        args = self.args
        asked = {
            "precision": None if args.mixed_precision == "no" else args.mixed_precision,
            "compile": args.torch_compile or None,
            "cpu": args.use_cpu or None,
            "timeout": None if args.ddp_timeout == _USUAL_TIMEOUT else args.ddp_timeout,
        }
        engine = engine_for(self.model, asked | self._engine_options)
        self.accelerator = EngineAccelerator(engine, self, self._stock_accelerator)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """The Engine moves only this rank's part."""

    def call_model_init(self, trial: Any = None) -> Any:
        if self.is_in_train and self.engine.checkpointer.models:
            self.engine.close()
            self.model = None
            self._make_engine()
        return super().call_model_init(trial)

    def _prepare_for_training(self, *given: Any, **named: Any) -> Any:
        prepared, args = super()._prepare_for_training(*given, **named), self.args
        size, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
        accumulated = f", times {steps} accumulated," if steps > 1 else ""
        announce(self.engine, f"per_device_train_batch_size={size}{accumulated}")
        if unused := [f"ddp_{name}" for name in _OF_DDP if getattr(args, f"ddp_{name}", None)]:
            self.engine.print(f"isotrain: without effect: {', '.join(unused)}", file=sys.stderr)
        return prepared

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if (
            type(resumed := super().get_resumed_dataloader(dataloader, num_batches))
            is DataLoaderShard
        ):
            self.accelerator.take(resumed)
        return resumed

    def evaluation_loop(self, *given: Any, **named: Any) -> Any:
        self.accelerator.start()
        return super().evaluation_loop(*given, **named)

    def log(self, logs: dict[str, float], *given: Any, **named: Any) -> None:
        super().log(logs, *given, **named)
        self.engine.log(logs, self.state.global_step)

    def hyperparameter_search(self, *given: Any, **named: Any) -> Any:
        if self.engine.num_processes > 1:
            raise InputError(
                "hyperparameter_search would give each rank trials of its own. Launch one job for "
                "each trial."
            )
        return super().hyperparameter_search(*given, **named)


def _refuse_what_cannot_be_exact(args: Any, model: Any, embeds_sentences: bool) -> None:
    one_process.refuse_conflicts(args)
    if args.world_size > 1 and (embeds_sentences or hasattr(args, "generation_batch_size")):
        raise InputError(
            f"This {type(args).__name__} has already sized its batches for {args.world_size} "
            "processes. Import isotrain.integrations.transformers before making it."
        )
    if args.optim in ("lomo", "adalomo") or args.optim.endswith("_layerwise"):
        raise InputError(
            f"optim={args.optim.value!r} updates weights during the backward pass, before their "
            "gradients are summed over the ranks. Use another optimizer."
        )
    if args.torch_compile_backend not in (None, "inductor"):
        raise InputError("isotrain compiles with inductor. Leave torch_compile_backend out.")
    devices = set((getattr(model, "hf_device_map", None) or {}).values())
    if len(devices) > 1 or getattr(model, "is_distributed_loading_by_transformers", False):
        raise InputError(
            "The model is already spread over devices. Load it without device_map, tp_plan and "
            "distributed_config, and launch with a layout such as --layout zero=3."
        )
