"""Damaged files give an error that names them: never a crash, and never wrong numbers."""

import json
import pickle
import random
import struct

import pytest
import torch

from isotrain.errors import InputError
from isotrain.formats import CheckpointError, open_checkpoint
from isotrain.formats.summary import summarize
from tests.formats.helpers import bits, flip, network, save_dcp, save_hf, tiny_llama, to, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WEIGHT = torch.arange(600.0).view(20, 30)
DATA_FILES = {
    "hf": "model.safetensors",
    "orbax": "w/0.0",
    "mlc": "params_shard_0.bin",
    "dcp": "__0_0.distcp",
    "pytorch": "pytorch_model.bin",
}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2400\n"
DAMAGE = {
    "missing": lambda file: file.unlink(),
    "short": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "empty": lambda file: file.write_bytes(b""),
    "git-lfs": lambda file: file.write_text(LFS_POINTER),
    "flipped": lambda file: flip(file, file.read_bytes().index(bits(WEIGHT)) + 100),
}


def make(tmp_path, kind):
    if kind == "pytorch":
        (tmp_path / kind).mkdir()
        torch.save({"w": WEIGHT}, tmp_path / kind / DATA_FILES[kind])
        return tmp_path / kind
    return to(save_hf(tmp_path / "source", {"w": WEIGHT}), tmp_path / kind, kind)


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        (kind, damage)
        for kind in DATA_FILES
        for damage in DAMAGE
        # safetensors and zarr have no checksums, and without its one file there is no checkpoint.
        if not (damage == "flipped" and kind in ("hf", "orbax"))
        and not (damage == "missing" and kind in ("hf", "pytorch"))
    ],
)
def test_damaged_data(tmp_path, ckpt, kind, damage):
    folder = make(tmp_path, kind)
    DAMAGE[damage](folder / DATA_FILES[kind])
    before = set(tmp_path.iterdir())
    checked = ckpt("check", folder)
    converted = ckpt("convert", folder, tmp_path / "out", "--to", "hf")
    assert (checked.code, converted.code) == (1, 2)
    for message in (checked.out, converted.err):
        assert str(folder / DATA_FILES[kind]) in message
        assert ("git lfs pull" in message) == (damage == "git-lfs")
    assert set(tmp_path.iterdir()) == before


@pytest.mark.quick
@pytest.mark.parametrize("outside", ["../source/model.safetensors", "/source", "a/../../b"])
def test_a_path_that_leaves_the_folder(tmp_path, outside):
    hf, mlc, orbax, dcp = (make(tmp_path, kind) for kind in ("hf", "mlc", "orbax", "dcp"))
    (hf / "model.safetensors").unlink()
    (hf / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": outside}}))
    for file, old in (
        (mlc / "tensor-cache.json", "params_shard_0.bin"),
        (orbax / "_METADATA", "w"),
    ):
        file.write_text(file.read_text().replace(f'"{old}"', f'"{outside}"'))
    metadata = pickle.loads((dcp / ".metadata").read_bytes())
    next(iter(metadata.storage_data.values())).relative_path = outside
    (dcp / ".metadata").write_bytes(pickle.dumps(metadata))
    for folder in (hf, mlc, orbax, dcp):
        with pytest.raises(CheckpointError, match="not a path inside its folder"):
            open_checkpoint(folder)


@pytest.mark.parametrize("rows", [2**30, 2**70, -1])
def test_an_index_that_claims_absurd_sizes(tmp_path, ckpt, rows):
    hf, mlc, orbax, dcp = (make(tmp_path, kind) for kind in ("hf", "mlc", "orbax", "dcp"))
    entry = {"dtype": "F32", "shape": [rows, 30], "data_offsets": [0, rows * 120]}
    header = json.dumps({"w": entry}).encode()
    (hf / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    for file, old in ((mlc / "tensor-cache.json", " 20,"), (orbax / "w/.zarray", "20,")):
        file.write_text(file.read_text().replace(old, f"{rows},", 1))
    metadata = pickle.loads((dcp / ".metadata").read_bytes())
    item = metadata.state_dict_metadata["w"]
    item.size = item.chunks[0].sizes = torch.Size([min(rows, 2**62), 30])
    (dcp / ".metadata").write_bytes(pickle.dumps(metadata))
    for folder in (hf, mlc, orbax, dcp):
        result = ckpt("convert", folder, tmp_path / "out", "--to", "hf")
        assert result.code == 2
        assert f"error: {folder}/" in result.err


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04Nr\xff\xff\xff\x7f.",  # Memo slot 2**31.
        b"\x80\x04\x8e" + struct.pack("<Q", 2**50) + b".",  # A string of 2**50 bytes.
        b"\x80\x04\x95" + struct.pack("<Q", 2**50) + b"N.",  # A frame of as many.
        b"\x80\x02\x82\x01.",  # An object from copyreg's registry.
    ],
)
def test_pickles_that_ask_for_too_much(tmp_path, data):
    (tmp_path / ".metadata").write_bytes(data)
    with pytest.raises(CheckpointError, match="not a valid pickle"):
        open_checkpoint(tmp_path)


def test_a_missing_shard_or_index(tmp_path, ckpt):
    source = save_hf(tmp_path / "in", {"a": torch.ones(9), "b": torch.ones(9)})
    out = to(source, tmp_path / "out", "hf", max_shard_bytes=40)
    for name in ("model-00002-of-00002.safetensors", "model.safetensors.index.json"):
        (out / name).unlink()
        assert f"{name}: is missing" in ckpt("check", out).out


def test_an_index_as_people_save_it(tmp_path):
    source = save_hf(tmp_path / "in", {"a": torch.ones(9), "b": torch.ones(9)})
    index = to(source, tmp_path / "out", "hf", max_shard_bytes=40) / "model.safetensors.index.json"
    text = index.read_text().replace("72", "NaN")
    for encoding in ("utf-8-sig", "utf-16"):
        index.write_text(text, encoding=encoding, newline="\r\n")
        assert list(open_checkpoint(index).tensors) == ["a", "b"]
    index.write_text(text.replace('"b"', '"a"'))
    with pytest.raises(CheckpointError, match="'a' has two different values"):
        open_checkpoint(index)


ODD_VALUES = [None, -1, 0, 1, 2**40, 2**70, 1.5, "", "..", "x", [], [0], [[]], {}, {"a": 1}, True]


def mutate_json(node, dice):
    if not isinstance(node, dict | list) or not node or dice.random() < 0.1:
        return dice.choice(ODD_VALUES)
    key = dice.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if dice.random() < 0.15:
        del node[key]
    else:
        node[key] = mutate_json(node[key], dice)
    return node


def mutate(data, dice):
    if data.startswith(b"{") and dice.random() < 0.8:
        return json.dumps(mutate_json(json.loads(data), dice)).encode()
    if data[8:9] == b"{" and dice.random() < 0.7:
        end = 8 + int.from_bytes(data[:8], "little")
        header = mutate(data[8:end], dice)
        return struct.pack("<Q", len(header)) + header + data[end:]
    data = bytearray(data)
    for _ in range(dice.randint(1, 3)):
        place = dice.randrange(len(data))
        data[place : place + dice.choice([1, 1, 1, 0, 4])] = dice.randbytes(1)
    return data


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    model = network()[4:]
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, 1)
    to(save_dcp(root / "dcp", model, optimizer), root / "orbax", "orbax")
    sharding = {"sharding_type": "NamedSharding", "shape": [2], "axis_names": ["x"]}
    (root / "orbax/_sharding").write_text(json.dumps({"c3RlcA==": json.dumps(sharding)}))
    to(root / "dcp", root / "hf", "hf", max_shard_bytes=80)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, root / "zip.pt")
    torch.save(state, root / "legacy.pt", _use_new_zipfile_serialization=False)
    tiny_llama(vocab_size=8, hidden_size=32, intermediate_size=32).save_pretrained(root / "llama")
    to(root / "llama", root / "mlc", "mlc", quantize="q4f16_1")
    (to(root / "llama", root / "bare", "mlc", quantize="q3f16_1") / "mlc-chat-config.json").unlink()
    return root


@pytest.mark.parametrize(
    "target",
    [
        "hf/model-00001-of-00002.safetensors",
        "hf/model.safetensors.index.json",
        "dcp/.metadata",
        "dcp/__0_0.distcp",
        "zip.pt",
        "legacy.pt",
        "orbax/_METADATA",
        "orbax/_sharding",
        "orbax/params.4.weight/.zarray",
        "mlc/tensor-cache.json",
        "mlc/mlc-chat-config.json",
        "bare/tensor-cache.json",
    ],
)
def test_fuzzed_files_are_read_or_refused(corpus, target, rounds=100):
    file, dice = corpus / target, random.Random(target)
    original, refused = file.read_bytes(), 0
    for _ in range(rounds):
        file.write_bytes(mutate(original, dice))
        try:
            reader = open_checkpoint(corpus / target.split("/")[0])
            summarize(reader)
            for name, info in reader.tensors.items():
                assert reader.read(name).shape == info.shape
        except InputError:
            refused += 1
        finally:
            file.write_bytes(original)
    assert refused
