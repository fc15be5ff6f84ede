"""Opens a tree, a step of named items, a manager's folder, or a lone `_sharding` file."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from isotrain.formats.base import CheckpointError, Entry, KeyPath, Reader
from isotrain.formats.orbax import metadata, optax
from isotrain.formats.orbax.arrays import Arrays
from isotrain.formats.side_files import find_side_files
from isotrain.formats.training import find_training
from isotrain.formats.tree import Tree, TreeReader, dotted
from isotrain.formats.untrusted import read_json, validated

_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": None}


class _Carried(BaseModel):
    """What isotrain keeps in `custom_metadata`, since it has no place among the arrays."""

    values: list[tuple[KeyPath, Any]] = []
    param_groups: list[dict[str, Any]] = []


class OrbaxReader(TreeReader):
    format = "orbax"

    def __init__(self, path: Path) -> None:
        self._facts: dict[str, Any] = {}
        self._placements: dict[str, str] = {}
        self._param_groups: list[dict[str, Any]] = []
        is_save = any((path / name).exists() for name in (metadata.TREE_FILE, metadata.STEP_FILE))
        if not is_save and (steps := metadata.finished_steps(path)):
            path = steps[max(steps)]
            self._facts["finished_steps"] = list(steps)
        folders = metadata.tree_folders(path)
        is_manager = not is_save and any(
            metadata.is_step(folder) and folder != path for folder in folders
        )
        if is_manager or not metadata.is_finished(path):
            raise CheckpointError(path, "holds only a save that never finished.")
        if not folders:
            raise CheckpointError(path, f"has no finished step and no {metadata.TREE_FILE}.")

        tree = Tree(files=find_side_files(path))
        for folder in folders:
            self._add_tree(tree, folder, (folder.name,) if len(folders) > 1 else ())
        if folders != [path]:
            for file in sorted(path.glob("*/metadata")):  # Items saved as JSON.
                if file.is_file() and file.parent.name not in tree.leaves:
                    tree.add((file.parent.name,), read_json(file))
        tree.training = optax.find_adam(tree, self._param_groups)
        if tree.training is None and (training := find_training(tree)) and training.optimizers:
            tree.training = training
        super().__init__(path, tree)

    def _add_tree(self, tree: Tree, folder: Path, root: KeyPath) -> None:
        index = folder / metadata.TREE_FILE
        described = validated(metadata.TreeMetadata, read_json(index), index)
        carried = validated(_Carried, (described.custom_metadata or {}).get("isotrain", {}), index)
        values = dict(carried.values)
        arrays = Arrays(folder, described, index)
        strings: dict[str, Any] | None = None
        for leaf in described.tree_metadata.values():
            name, kind = dotted(leaf.path), leaf.value_metadata.value_type
            if leaf.path in values:
                continue
            value: Any
            if leaf.value_metadata.skip_deserialize:
                value = _EMPTY.get(kind)
            elif kind == "string":
                strings = strings or read_json(folder / metadata.STRINGS_FILE)
                if (value := strings.get(name)) is None:
                    raise CheckpointError(folder / metadata.STRINGS_FILE, f"lacks {name!r}.")
            else:
                value = arrays.open(name)
            if dotted(root + leaf.path) in tree.leaves:
                raise CheckpointError(index, f"has two leaves that share the array {name!r}.")
            tree.add(root + leaf.path, value)
        for path, value in values.items():
            tree.add(root + path, value)
        if all(_names_parameters(group) for group in carried.param_groups):
            self._param_groups += carried.param_groups
        if (sharding := folder / metadata.SHARDING_FILE).exists():
            for name, placement in metadata.read_placements(sharding).items():
                self._placements[dotted((*root, name))] = placement
        self._facts["storage"] = f"zarr {arrays.zarr}" + (" in OCDBT" if arrays.ocdbt else "")
        self._facts["lost_chunks_detectable"] = arrays.all_chunks_stored

    def weights(self, model: int = 0) -> Reader:
        """Without Adam's state to point at the model, Flax's `params` collection is it."""
        tree = Tree.of(self)
        if self.contents.training is not None or not tree.below(("params",)):
            return super().weights(model)
        names = optax.model_names(tree, ("params",))
        leaves = {name: tree.leaves[stored] for name, stored in names.items()}
        return TreeReader(self.path, Tree(leaves, files=tree.files))

    def placement(self, name: str) -> str | None:
        return self._placements.get(name)

    def details(self) -> dict[str, Any]:
        return self._facts


def _names_parameters(group: dict[str, Any]) -> bool:
    names = group.get("params")
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


class ShardingReader(TreeReader):
    """A `_sharding` file without its checkpoint: names and placements, but no shapes or data."""

    format = "orbax"

    def __init__(self, file: Path) -> None:
        self._placements = metadata.read_placements(file)
        super().__init__(file, Tree())

    def listing(self) -> list[Entry]:
        return [Entry(name, None, 0, where) for name, where in sorted(self._placements.items())]

    def weights(self, model: int = 0) -> Reader:
        raise self._no_data()

    def check(self) -> list[str]:
        return [str(self._no_data())]

    def _no_data(self) -> CheckpointError:
        return CheckpointError(
            self.path, f"only lists placements. The arrays need the folder's {metadata.TREE_FILE}."
        )
