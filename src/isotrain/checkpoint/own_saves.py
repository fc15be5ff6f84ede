"""A model's own `save_pretrained`, which reads raw storage and so must be shown whole weights."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

from isotrain.checkpoint import adapters, pretrained
from isotrain.checkpoint.agreement import together
from isotrain.checkpoint.provenance import stand_ins
from isotrain.nn.replacement import restore_forward
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.wrapper import Wrapper
from isotrain.torch_internals import own_buffers, own_parameters, without_modes

_METHODS = ("save_pretrained", "save_lora_adapter")


def gathering_saves(module: nn.Module, mesh: Mesh) -> dict[str, Callable[..., Any]]:
    """By name, the methods with which a module saves itself, made to gather its shards first."""
    found = {name: getattr(type(module), name, None) for name in _METHODS}
    return {
        name: MethodType(_gathering(save, mesh), module)
        for name, save in found.items()
        if inspect.isfunction(save)
    }


def _gathering(save: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    # diffusers' pipelines read the signature to choose what to pass on.
    @functools.wraps(save)
    def gathered(module: Any, *args: Any, **options: Any) -> Any:
        if options.get("state_dict") is not None or is_whole(module):
            return save(module, *args, **options)
        with without_modes():
            mesh.rollcall.meet(save.__name__)
            main, tensors = mesh.job.rank == 0, module.state_dict(keep_vars=True)
            shards = {name: t for name, t in tensors.items() if isinstance(t, Wrapper)}
            copies: dict[int, Tensor] = {}
            names = _needed(module, save.__name__, tensors, options) & shards.keys()
            for key, shard in {id(shards[name]): shards[name] for name in sorted(names)}.items():
                whole = shard.full_tensor().detach()
                copies |= {key: whole.cpu()} if main else {}
            shown = stand_ins(shards)
            shown |= {name: copies[id(t)] for name, t in shards.items() if id(t) in copies}
            results = []

            def write() -> None:
                if _runs_prompts(module):
                    given = {"is_main_process": main, "state_dict": tensors | shown}
                    results.append(save(module, *args, **(options | given)))
                elif main:
                    with showing(module, shown), _as_plain(module):
                        results.append(save(module, *args, **options))

            together(mesh.host_world, save.__name__, write)
            return results[0] if results else None

    return gathered


def _needed(module: Any, method: str, tensors: Mapping[str, Tensor], options: Any) -> set[str]:
    """Adapters are saved alone, so their base model stays sharded."""
    saves_all = pretrained.is_diffusers(module) and method == "save_pretrained"
    if saves_all or not adapters.has_adapters(module):
        return set(tensors)
    embeddings = options.get("save_embedding_layers", "auto")
    return set(adapters.adapter_sources(module, tensors, save_embedding_layers=embeddings))


def _runs_prompts(module: Any) -> bool:
    """peft runs a prompt encoder to save it, which every rank must do."""
    configs = module.peft_config.values() if adapters.has_adapters(module) else ()
    return any(config.is_prompt_learning for config in configs)


@contextmanager
def showing(module: nn.Module, state: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside, the module holds these tensors of a `state_dict` in place of its sharded ones."""
    live = module.state_dict(keep_vars=True)
    shown = {
        id(live[name]): nn.Parameter(tensor, requires_grad=False)
        for name, tensor in state.items()
        if isinstance(live[name], Wrapper)
    }
    with ExitStack() as stack:
        for table in (own(m) for m in module.modules() for own in (own_parameters, own_buffers)):
            stack.callback(table.update, dict(table))
            table.update({name: shown[id(t)] for name, t in table.items() if id(t) in shown})
        yield


@contextmanager
def _as_plain(module: nn.Module) -> Iterator[None]:
    """Inside, one rank can run it on the host, as sentence-transformers does for a model card."""
    on_host = functools.cache(lambda t: nn.Parameter(t.detach().cpu(), requires_grad=False))
    is_complete = not any(p.is_meta for p in module.parameters())
    with ExitStack() as stack:
        for each in module.modules() if is_complete else ():
            stack.callback(vars(each).update, dict(vars(each)))
            restore_forward(each)
            for table in (own_parameters(each), own_buffers(each)):
                stack.callback(table.update, dict(table))
                table.update(
                    {n: on_host(t) for n, t in table.items() if t is not None and not t.is_cpu}
                )
        yield


def is_whole(model: nn.Module) -> bool:
    return not any(isinstance(p, Wrapper) for p in model.parameters())
