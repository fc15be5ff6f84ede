"""Show a job to Accelerate and transformers as one process. Only the rank stays true, so that one
rank writes files."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers.training_args import TrainingArguments

from isotrain import environment
from isotrain.errors import InputError
from isotrain.runtime.job import join

_REFUSED = {
    "deepspeed": "Leave it out, and launch with --layout zero=2 or zero=3, or give its file as "
    "--config",
    "fsdp": "Leave it out, and launch with --layout zero=3",
    "parallelism_config": "Leave it out, and launch with a layout such as --layout dp=2,tp=2",
    "auto_find_batch_size": "Give the batch size, and let --layout auto fit it into memory",
    "save_on_each_node": "Save to a folder that all hosts share, or to an object store",
    "fp16_full_eval": "Use fp16=True, or cast the model before the Trainer gets it",
    "bf16_full_eval": "Use bf16=True, or cast the model before the Trainer gets it",
    "torch_compile_mode": "Leave it out; torch_compile=True compiles each block",
    "use_vllm": "Leave it out, so that the model itself generates",
    "use_transformers_continuous_batching": "Leave it out, so that generate is used",
}


def refuse_conflicts(args: Any) -> None:
    for name, remedy in _REFUSED.items():
        if getattr(args, name, None):
            raise InputError(f"The training argument {name} does not work with isotrain. {remedy}.")


def take_over(args: Any) -> torch.device:
    """Stands for the arguments' own setting up of devices."""
    refuse_conflicts(args)
    AcceleratorState._reset_state(reset_partial_state=True)
    args.distributed_state = PartialState(cpu=args.use_cpu)
    device = join(cpu=args.use_cpu).device
    args._n_gpu = int(device.type != "cpu")
    if args._n_gpu and hasattr(args, "model_init_kwargs"):
        # In one process, TRL spreads a model that it loads over all the GPUs.
        args.model_init_kwargs = {"device_map": None, **(args.model_init_kwargs or {})}
    return device


def _in_job() -> bool:
    return environment.membership().size > 1 or torch.distributed.is_initialized()


@functools.cache
def install() -> None:
    """Outside a job of several processes, each replaced method does what it did."""
    own_init, own_wait = PartialState.__init__, PartialState.wait_for_everyone
    own_setup = vars(TrainingArguments)["_setup_devices"]
    own_first = TrainingArguments.main_process_first

    def init(state: Any, cpu: bool = False, **options: Any) -> None:
        if _in_job() and not state._shared_state:
            job = join(cpu=cpu)
            state._shared_state.update(
                _cpu=job.device.type == "cpu",
                backend=None,
                debug=False,
                device=job.device,
                distributed_type=DistributedType.NO,
                num_processes=1,
                process_index=job.rank,
                local_process_index=job.local_rank,
            )
        own_init(state, cpu, **options)

    def wait_for_everyone(state: Any) -> None:
        if _in_job() and state.num_processes == 1:
            join(cpu=state.device.type == "cpu").barrier()
        own_wait(state)

    @contextmanager
    def main_process_first(args: Any, local: bool = True, desc: str = "work") -> Iterator[None]:
        state = args.distributed_state
        first = state.local_main_process_first if local else state.main_process_first
        with first() if _in_job() else own_first(args, local, desc):
            yield

    setup = functools.cached_property(lambda a: (take_over if _in_job() else own_setup.func)(a))
    setup.__set_name__(TrainingArguments, "_setup_devices")
    TrainingArguments._setup_devices = setup
    TrainingArguments.main_process_first = main_process_first
    PartialState.__init__, PartialState.wait_for_everyone = init, wait_for_everyone
