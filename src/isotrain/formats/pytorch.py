"""Files written by `torch.save`, such as `pytorch_model.bin`, single or sharded. Read only."""

from pathlib import Path

from isotrain.formats.base import CheckpointError
from isotrain.formats.huggingface import read_shards
from isotrain.formats.side_files import find_side_files
from isotrain.formats.torch_archive import load_archive
from isotrain.formats.training import find_training
from isotrain.formats.tree import Lazy, Tree, TreeReader, flatten

FILE_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")


class PyTorchReader(TreeReader):
    format = "pytorch"

    def __init__(self, path: Path) -> None:
        tree = Tree(files=find_side_files(path.parent))
        if path.suffix == ".json":
            tree.leaves = read_shards(path, lambda shard: _load(shard, Tree()).tensors)
        else:
            tree.training = find_training(_load(path, tree))
        super().__init__(path, tree)


def _load(file: Path, tree: Tree) -> Tree:
    root = load_archive(file)
    for path, leaf in flatten({file.stem: root} if isinstance(root, Lazy) else root):
        tree.add(path, leaf)
    if not tree.tensors:
        raise CheckpointError(file, "holds no tensors.")
    return tree
