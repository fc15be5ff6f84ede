"""Finding copies of a tensor that differ between ranks, as after a flipped bit."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
import xxhash
from torch import Tensor

from isotrain.checkpoint.agreement import listing
from isotrain.errors import IsotrainError
from isotrain.formats.raw import as_bytes
from isotrain.runtime.group import Group
from isotrain.sharding.sharded import Sharded, local_elements

# A prime, so that no regular pattern of changes falls into few columns.
_COLUMNS = 1021
_WORDS = {1: torch.int8, 2: torch.int16}
_MODULUS = 2**61 - 1


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Of the bits that this rank holds of each. A device sends the host about a thousandth."""
    folded = [_folded(local_elements(tensor).detach()) for tensor in tensors]
    return [xxhash.xxh3_64_intdigest(as_bytes(words.cpu())) for words in folded]


def _folded(tensor: Tensor) -> Tensor:
    """The bits as a table of integers, and its sums by row and by column.

    Changes hide from both only if they cancel in every row and in every column.
    """
    flat = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
    words = flat.view(_WORDS.get(flat.itemsize, torch.int32)) if len(flat) else flat
    if len(words) < 8 * _COLUMNS:
        return words
    whole = len(words) - len(words) % _COLUMNS
    table = words[:whole].view(-1, _COLUMNS)
    return torch.cat([*(table.sum(axis, dtype=words.dtype) for axis in (0, 1)), words[whole:]])


def differences(tensors: Mapping[str, Tensor], group: Group) -> dict[str, str]:
    """For each tensor whose copies differ, which ranks do. Every rank of the job calls it.

    While they agree, each rank sends one number: the owner of some elements subtracts their
    checksum as often as the other holders add it.
    """
    copies = {name: _copies(tensor, group.size) for name, tensor in tensors.items()}
    shared = {name: tensor for name, tensor in tensors.items() if copies[name] > 1}
    sums = dict(zip(shared, checksums(shared.values()), strict=True))
    balance = 0
    for name, tensor in shared.items():
        is_owner = tensor.spec.owned if isinstance(tensor, Sharded) else group.index == 0
        value = xxhash.xxh3_64_intdigest(f"{name}{_part(tensor)}".encode(), sums[name])
        balance += value * (1 - copies[name] * is_owner)
    if not sum(number for (number,) in group.gather_numbers([balance % _MODULUS])) % _MODULUS:
        return {}
    holders = defaultdict[tuple[str, str], dict[int, list[int]]](dict)
    own = [(name, _part(tensor), sums[name]) for name, tensor in shared.items()]
    for rank, entries in zip(group.ranks, group.gather_objects(own), strict=True):
        for name, part, checksum in entries:
            holders[name, part].setdefault(checksum, []).append(rank)
    camps = ((name, [*by_sum.values()]) for (name, _), by_sum in holders.items())
    return {name: _in_words(ranks) for name, ranks in camps if len(ranks) > 1}


def drift_error(found: Mapping[str, str], step: int, outcome: str) -> IsotrainError:
    return IsotrainError(
        f"At step {step}, copies that must be equal on all ranks differ{outcome}."
        + listing("drifted", (f"{name}: {ranks}" for name, ranks in found.items()))
        + "\nIf the script changes these on some ranks only, or with each rank's own random "
        "numbers, make it change them alike. Otherwise suspect the hardware, or a kernel that is "
        "not deterministic. Then resume from the last checkpoint."
    )


def _copies(tensor: Tensor, ranks: int) -> int:
    """How many ranks hold the elements that this one does."""
    if not isinstance(tensor, Sharded):
        return ranks if tensor.layout == torch.strided and not tensor.is_meta else 0
    spec = tensor.spec
    if spec.region is None or spec.start == spec.stop:
        return 0
    return spec.regions.count(spec.region) * ranks // (spec.model.size * spec.shards.size)


def _part(tensor: Tensor) -> str:
    if not isinstance(tensor, Sharded):
        return ""
    return str((tensor.spec.region, tensor.spec.start, tensor.spec.stop))


def _in_words(camps: list[list[int]]) -> str:
    largest, *others = sorted(camps, key=len, reverse=True)
    rest = sorted(rank for camp in others for rank in camp)
    if len(largest) <= len(rest):
        return f"rank {largest[0]} differs from rank {rest[0]}, and there is no majority"
    who = f"ranks {', '.join(map(str, rest[:8]))} differ" if rest[1:] else f"rank {rest[0]} differs"
    return f"{who} from the other {len(largest)}"
