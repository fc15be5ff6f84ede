"""The process's random generators: reading, setting and forking their state."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash


def mix(*parts: int | bytes | str) -> int:
    """A 31-bit seed that depends on every part."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else f"{part};".encode())
    return digest.intdigest() >> 33


def torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    module = torch.get_device_module(device)
    return [torch.default_generator, module.default_generators[device.index]]


def all_generators(device: torch.device) -> list[Any]:
    """The generators behind torch's, numpy's and Python's module-level functions."""
    return [*torch_generators(device), np.random, random]


def on_host() -> list[Any]:
    return all_generators(torch.device("cpu"))


def is_generator(value: Any) -> bool:
    kinds = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, device="cpu"))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def get_states(generators: list[Any]) -> list[Any]:
    return [get_state(generator) for generator in generators]


def set_states(generators: list[Any], states: list[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        set_state(generator, state)


def digest(generators: list[Any]) -> int:
    """Changes with each draw from one of `generators`, and is never 0."""
    return xxhash.xxh3_64_intdigest(pickle.dumps(get_states(generators))) | 1


def fingerprint(device: torch.device | None = None) -> int:
    """A seed that follows from torch's generators on the host and `device`, without a draw."""
    found = torch_generators(device or torch.device("cpu"))
    return mix(*(get_state(generator).tobytes() for generator in found))


@contextmanager
def forked(generators: list[Any]) -> Iterator[None]:
    """Whatever is drawn inside, the generators come out as they went in."""
    states = get_states(generators)
    try:
        yield
    finally:
        set_states(generators, states)


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
