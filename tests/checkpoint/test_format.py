"""The native format, with no process group."""

import argparse
import collections
import dataclasses
import enum
import itertools
import json
import math
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash

from isotrain.errors import InputError
from isotrain.formats import CheckpointError, Contents, TensorInfo, boxes
from isotrain.formats.base import OptimizerState, Training
from isotrain.formats.native import NativeReader, NativeWriter, cutting, is_native, values

pytestmark = pytest.mark.quick


def write(folder, tensors, **contents):
    folder.mkdir(parents=True, exist_ok=True)
    infos = {name: TensorInfo.of(tensor) for name, tensor in tensors.items()}
    writer = NativeWriter(folder, Contents(infos, **contents))
    for name in writer.order:
        writer.write(name, tensors[name])
    writer.finish()
    return folder


def edit_manifest(folder, change):
    """Change a manifest and sign it again, as the specification says."""
    body = json.loads((folder / "manifest.json").read_text())
    del body["xxh3"]
    change(body)
    body["xxh3"] = xxhash.xxh3_64_hexdigest(json.dumps(body, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps(body))


def same_bits(first, second):
    return (first.shape, first.dtype) == (second.shape, second.dtype) and torch.equal(
        first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8)
    )


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_BYTES", 40)


@pytest.fixture
def checkpoint(tmp_path, small_pieces):
    tensors = {"w": torch.arange(24.0).view(4, 6), "b": torch.ones(3, dtype=torch.int8)}
    return write(tmp_path / "c", tensors, values={"lr": 0.125}, training=Training([{"w": "w"}]))


def test_every_dtype_and_shape_comes_back(tmp_path, small_pieces):
    dtypes = [torch.bool, torch.int8, torch.uint16, torch.int64, torch.float8_e4m3fn]
    dtypes += [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
    tensors = {
        f"{dtype}{shape}": (torch.rand(shape) * 9).to(dtype)
        for dtype in dtypes
        for shape in [(), (0, 3), (50,), (3, 4, 7)]
    }
    reader = NativeReader(write(tmp_path, tensors))
    assert list(reader.tensors) == list(tensors)
    assert all(same_bits(reader.read(name), tensor) for name, tensor in tensors.items())
    assert reader.check() == []


def test_any_box_can_be_read_across_pieces(tmp_path, small_pieces):
    tensor, rng = torch.randn(5, 4, 13), random.Random(0)
    reader = NativeReader(write(tmp_path, {"t": tensor}))
    for _ in range(60):
        box = tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in tensor.shape)
        assert torch.equal(reader.read("t", box), tensor[box])


def test_the_specification_and_the_safetensors_library_are_enough_to_read_it(checkpoint):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    whole = torch.full(manifest["tensors"]["w"]["shape"], math.nan)
    assert len(manifest["tensors"]["w"]["pieces"]) == 4
    for piece in manifest["tensors"]["w"]["pieces"]:
        file = checkpoint / manifest["files"][piece["file"]]["name"]
        data = safetensors.torch.load_file(file)[f"w[{','.join(map(str, piece['offset']))}]"]
        assert xxhash.xxh3_64_hexdigest(data.numpy().tobytes()) == piece["xxh3"]
        assert file.read_bytes()[piece["start"] :].startswith(data.numpy().tobytes())
        whole[boxes.box_at(piece["offset"], piece["shape"])] = data
    assert torch.equal(whole, torch.arange(24.0).view(4, 6))


def test_contents_come_back(tmp_path):
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["0"]}]
    contents = {
        "values": {"n": 3, "best": math.inf, "marks": {30: 1}, "text": "é\n", "none": None},
        "paths": {"m": ("opt", 0, "mu")},
        "training": Training(
            [{"a": "w", "tied": "w"}],
            [OptimizerState({"0": {"exp_avg": "m", "step": "n"}}, groups, by_position=True)],
            step=3,
        ),
    }
    tensors = {"w": torch.ones(2), "m": torch.zeros(2)}
    read = NativeReader(write(tmp_path, tensors, files={"config.json": b"{}"}, **contents)).contents
    assert {name: getattr(read, name) for name in contents} == contents
    assert read.files["config.json"].read_bytes() == b"{}"


def test_a_root_opens_at_its_highest_step(tmp_path):
    assert not is_native(tmp_path)
    for step in (99_999_999, 100_000_000, 5):
        write(tmp_path / f"step-{step:08}", {"t": torch.tensor(step)})
    write(tmp_path / ".step-200000000.0123abcd.saving", {"t": torch.tensor(0)})
    assert is_native(tmp_path)
    assert NativeReader(tmp_path).read("t") == 100_000_000


def test_every_flipped_byte_is_found_and_its_file_named(checkpoint):
    for file in checkpoint.iterdir():
        good = file.read_bytes()
        for at in range(len(good)):
            file.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :])
            try:
                problems = NativeReader(checkpoint).check()
            except CheckpointError as error:
                problems = [str(error)]
            assert [str(file) in problem for problem in problems] == [True], (file.name, at)
        file.write_bytes(good)


def test_reading_verifies_only_the_pieces_that_it_touches(checkpoint):
    (file,) = checkpoint.glob("*.safetensors")
    last_row = torch.arange(18.0, 24.0).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(last_row, bytes(len(last_row))))
    reader = NativeReader(checkpoint)
    assert reader.read("w", (slice(0, 3),)).sum() == sum(range(18))
    with pytest.raises(CheckpointError, match=rf"{file.name}: is damaged.*'w'"):
        reader.read("w", (slice(3, 4), slice(0, 1)))


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.strip().encode(),
    ],
)
def test_a_manifest_may_be_respelled(checkpoint, respell):
    manifest = checkpoint / "manifest.json"
    manifest.write_bytes(respell(manifest.read_text()))
    assert NativeReader(checkpoint).check() == []


def _piece(body, number=1):
    return body["tensors"]["w"]["pieces"][number]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["files"][0].update(name="../other.safetensors"), "files.0.name"),
        (lambda m: m["files"][0].update(name="/elsewhere/other"), "files.0.name"),
        (lambda m: m["files"][0].update(name=".."), "files.0.name"),
        (lambda m: m["side_files"].update({"../config.json": ""}), "side_files"),
        (lambda m: _piece(m).update(offset=[0, 0]), "gap or overlap"),
        (lambda m: m["tensors"]["w"]["pieces"].pop(), "gap or overlap"),
        (lambda m: _piece(m).update(offset=[4, 0]), "outside"),
        (lambda m: _piece(m).update(start=10**6), "outside"),
        (lambda m: _piece(m).update(file=1), "outside"),
        (lambda m: _piece(m).update(offset=[-1, 0]), "offset"),
        (lambda m: m["tensors"]["w"].update(shape=[2**40, 2**40]), "limit"),
        (lambda m: m["tensors"]["w"].update(dtype="load"), "unknown dtype"),
        (lambda m: m["training"]["models"][0].update(w="gone"), "'gone'"),
        (lambda m: m["values"].update(lr={"$tuple": 3}), "bad value"),
        (lambda m: m.update(version=2), "Upgrade isotrain"),
    ],
)
def test_a_manifest_that_is_signed_but_wrong_is_refused(checkpoint, change, message):
    edit_manifest(checkpoint, change)
    with pytest.raises(InputError, match=rf"manifest\.json.*{message}"):
        NativeReader(checkpoint)


def test_tiling_agrees_with_counting_each_element():
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(3000):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 3))]
        chosen = [
            tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in shape)
            for _ in range(rng.randint(0, 4))
        ]
        counts = np.zeros(shape, int)
        for box in chosen:
            counts[box] += 1
        outcomes[exact := bool((counts == 1).all())] += 1
        assert boxes.cover_exactly(chosen, shape) == exact, (shape, chosen)
    assert min(outcomes.values()) > 100


def test_a_gap_never_cancels_an_overlap_of_its_size():
    for first, second in itertools.combinations(range(1, 60), 2):
        shifted = [(slice(0, first),), (slice(first - 1, second - 1),), (slice(second, 60),)]
        assert not boxes.cover_exactly(shifted, (60,)), shifted


Point = collections.namedtuple("Point", "x y")


class Phase(enum.Enum):
    WARM = "warm"


@dataclasses.dataclass(frozen=True)
class Best:
    loss: float
    at: Point


def through_json(value):
    stored = {}

    def keep(place, tensor):
        stored[place] = tensor.clone()
        return place

    tree = json.loads(json.dumps(values.encode(value, "state", keep), allow_nan=False))
    # A conversion passes values on half decoded, and must not change them.
    assert values.encode(values.decode_plain(tree), "state", None) == tree
    return values.decode(tree, lambda name, _: stored[name])


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**80, -0.0, 5e-324, math.inf, -math.inf, math.nan, 1 - 2j, "\ud800é", b"\0"],
        {1: "a", "1": "b", (2, None): [()], 0.5: {}, frozenset([1]): 0},
        {"$tuple": [1]},
        {"$tensor": "x", "other": 1},
        collections.Counter({30: 1, 80: 2}),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, (2,)], maxlen=5),
        [{3, 1}, range(1, 9, 2), Path("a/b"), torch.Size([2, 3]), torch.bfloat16],
        [np.float32(0.1), np.int64(3), np.bool_(True), np.float64(0.1), np.str_("x")],
        [np.arange(600, dtype=">u2").reshape(20, 30).T, np.zeros((0, 2)), np.array(1.5)],
        {"nest": [(torch.arange(3), {4: torch.ones(())})], "on": torch.device("cpu")},
        Best(0.5, Point(1, Phase.WARM)),
        np.random.default_rng(0).bit_generator.state,
        random.Random(0).getstate(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_keep_their_types(value):
    with np.printoptions(threshold=sys.maxsize):
        assert repr(through_json(value)) == repr(value)


@pytest.mark.parametrize("value", [len, argparse.Namespace(), np.array([{}]), int])
def test_a_value_that_needs_pickle_is_refused_by_its_place(value):
    with pytest.raises(InputError, match=re.escape("state.runs.1 is a")):
        through_json({"runs": [0, value]})


@pytest.mark.parametrize("name", ["this:Zen", "collections:Counter", "builtins:print"])
def test_decoding_imports_nothing_and_builds_only_plain_records(name):
    with pytest.raises(InputError, match="imported no such"):
        values.decode({"$record": [name, {}]}, lambda *_: None)
    assert "this" not in sys.modules
