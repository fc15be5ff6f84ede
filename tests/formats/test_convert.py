"""What holds for every format."""

import errno
import json
import random
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from isotrain.errors import InputError, IsotrainError
from isotrain.formats import open_checkpoint
from isotrain.formats.convert import TARGETS, Options, convert
from tests.formats.helpers import assert_identical, assorted, read_all, save_hf, tiny_llama, to


@pytest.fixture
def source(tmp_path):
    folder = save_hf(tmp_path / "source", assorted())
    (folder / "config.json").write_text('{"dtype": "float32"}')
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.mark.quick
@pytest.mark.parametrize("target", TARGETS)
def test_round_trip_keeps_bits_and_side_files(source, tmp_path, target, ckpt):
    middle = to(source, tmp_path / "middle", target)
    assert open_checkpoint(middle).format == target
    back = to(middle, tmp_path / "back", "hf")
    assert_identical(load_file(back / "model.safetensors"), assorted())
    for name in ("config.json", "tokenizer.json"):
        assert (back / name).read_bytes() == (source / name).read_bytes()
    assert ckpt("diff", source, middle).code == 0
    assert ckpt("check", middle).code == 0
    listed = ckpt("inspect", middle, "--json").json["tensors"]
    assert {t["name"]: t["shape"] for t in listed} == {
        name: list(tensor.shape) for name, tensor in assorted().items()
    }


@pytest.mark.parametrize("target", TARGETS)
def test_any_box_equals_that_slice(source, tmp_path, target, monkeypatch):
    monkeypatch.setattr("isotrain.formats.orbax.arrays.MAX_CHUNK_BYTES", 150)
    reader, dice = open_checkpoint(to(source, tmp_path / "out", target)), random.Random(0)
    for name, tensor in assorted().items():
        for _ in range(12):
            sizes = tensor.shape[: dice.randint(0, tensor.dim())]
            box = tuple(slice(*sorted(dice.choices(range(n + 1), k=2))) for n in sizes)
            assert_identical({name: reader.read(name, box)}, {name: tensor[box]})


@pytest.mark.parametrize("target", TARGETS)
def test_changing_what_was_read_leaves_the_checkpoint_alone(source, tmp_path, target):
    reader = open_checkpoint(to(source, tmp_path / "out", target))
    reader.read("mapped").add_(1)
    assert torch.equal(reader.read("mapped"), assorted()["mapped"])


@pytest.mark.parametrize("target", ["isotrain", "hf", "mlc", "dcp"])
def test_empty_tensors(tmp_path, target):
    tensors = {"none": torch.zeros(0, 3), "some": torch.ones(2)}
    out = to(save_hf(tmp_path / "in", tensors), tmp_path / "out", target)
    assert_identical(read_all(out), tensors)


def test_transformers_opens_our_shards_and_we_open_its(tmp_path, ckpt):
    model = tiny_llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="40kB")
    arguments = ("--to", "hf", "--max-shard-size", "30kB")
    assert ckpt("convert", tmp_path / "theirs", tmp_path / "ours", *arguments).code == 0
    assert len(list((tmp_path / "ours").glob("model-*.safetensors"))) > 3
    loaded = type(model).from_pretrained(tmp_path / "ours")
    assert_identical(loaded.state_dict(), model.state_dict())


def test_select_and_dtype(source, tmp_path, ckpt):
    arguments = ("--select", "layers", "--select", "c*t", "--dtype", "fp16", "--to", "hf")
    assert ckpt("convert", source, tmp_path / "out", *arguments).code == 0
    expected = {name: t.half() for name, t in assorted().items() if name.startswith("layers")}
    assert_identical(read_all(tmp_path / "out"), expected | {"count": assorted()["count"]})
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"dtype": "float16"}


def test_a_cast_that_overflows_is_refused(tmp_path):
    source = save_hf(tmp_path / "in", {"w": torch.tensor([1.0, -torch.inf, 1e6])})
    with pytest.raises(InputError, match=r"'w' holds 1e\+06, which is too large for float16"):
        to(source, tmp_path / "out", "hf", dtype="fp16")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--to orbx", "Did you mean 'orbax'"),
        ("--to hf --select nothing", "matches nothing"),
        ("--to hf --dtype int4", "--dtype int4 is not known"),
        ("--to hf --quantize q4f16_1", "only with --to mlc"),
        ("--to mlc --quantize q4f16_1 --dtype bf16", "leave out --dtype"),
        ("--to hf --max-shard-size big", "is not a size"),
        ("--to hf --rules flx", "Did you mean 'flax'"),
        ("--to hf --model 1", "several models"),
        ("--to orbax --like somewhere", "--like does not apply"),
    ],
)
def test_bad_options(source, tmp_path, ckpt, arguments, message):
    result = ckpt("convert", source, tmp_path / "out", *arguments.split())
    assert (result.code, message in result.err) == (2, True), result.err
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("command", ["inspect", "check"])
def test_no_checkpoint_is_bad_input(tmp_path, ckpt, command):
    assert ckpt(command, tmp_path / "absent").code == 2
    result = ckpt(command, tmp_path)
    assert result.code == 2
    assert "known format" in result.err


def test_only_force_replaces_and_never_the_source(source, tmp_path, ckpt):
    out = to(source, tmp_path / "out", "dcp")
    assert "--force" in ckpt("convert", source, out, "--to", "hf").err
    assert open_checkpoint(out).format == "dcp"
    for holder in (source, tmp_path):
        assert "holds the source" in ckpt("convert", source, holder, "--to", "hf", "--force").err
    assert ckpt("convert", source, out, "--to", "hf", "--force").code == 0
    assert open_checkpoint(out).format == "hf"
    assert sorted(tmp_path.iterdir()) == [out, source]


@pytest.mark.parametrize("target", TARGETS)
def test_a_full_disk_keeps_the_old_destination(source, tmp_path, target):
    out = save_hf(tmp_path / "out", {"old": torch.ones(1)})

    def fail_midway(done, total):
        if done > total / 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(IsotrainError, match=r"was not written.*No space"):
        convert(source, out, Options(target, force=True), fail_midway)
    assert list(read_all(out)) == ["old"]
    assert sorted(tmp_path.iterdir()) == [out, source]


def test_sigterm_leaves_nothing(source, tmp_path, ckpt, monkeypatch):
    finish = "isotrain.formats.huggingface.write_side_files"
    monkeypatch.setattr(finish, lambda *_: signal.raise_signal(signal.SIGTERM))
    assert ckpt("convert", source, tmp_path / "out", "--to", "hf").code == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == [source]


def test_diff(tmp_path, ckpt):
    ones = torch.ones(4)
    a = {"same": ones, "near": ones, "cast": ones, "shape": ones, "nan": ones, "a": ones}
    b = {
        "same": ones,
        "near": torch.tensor([1, 1, 1, 1.25]),
        "cast": ones.half(),
        "shape": ones.view(2, 2),
        "nan": ones * torch.nan,
        "b": ones,
    }
    a, b = (
        save_hf(tmp_path / name, {key: tensor.clone() for key, tensor in tensors.items()})
        for name, tensors in (("a", a), ("b", b))
    )
    b = to(b, tmp_path / "b.dcp", "dcp")
    result = ckpt("diff", a, b, "--json")
    found = {difference["name"]: difference for difference in result.json["different"]}
    assert (result.code, set(found)) == (1, {"near", "cast", "shape", "nan"})
    assert (result.json["only_in_a"], result.json["only_in_b"]) == (["a"], ["b"])
    near = found["near"]
    assert (near["elements"], near["max_absolute"], near["relative_error"]) == (1, 0.25, 0.125)
    loose = ckpt("diff", a, b, "--json", "--atol", 0.3).json
    assert {difference["name"] for difference in loose["different"]} == {"shape", "nan"}
    assert "float32[4] against float32[2, 2]" in ckpt("diff", a, b).out


def test_diff_sees_the_last_bit_of_a_large_integer(tmp_path, ckpt):
    a, b = (save_hf(tmp_path / str(i), {"n": torch.tensor([2**62 + i])}) for i in range(2))
    assert ckpt("diff", a, b).code == 1


def test_names_are_printed_as_text(tmp_path, ckpt):
    source = save_hf(tmp_path / "in", {"[bold]w[/x]": torch.ones(1), "\x1b[2J": torch.ones(1)})
    out = ckpt("inspect", source).out
    assert "[bold]w[/x]" in out
    assert "\x1b" not in out


_PEAK_GROWTH = """
import sys
from pathlib import Path
import torch, torch.distributed.checkpoint
from isotrain.formats import Contents, TensorInfo
from isotrain.formats.convert import Options, convert
from isotrain.formats.huggingface import HuggingFaceWriter

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10

source, tensor = Path(sys.argv[1]), torch.ones(2**20)
writer = HuggingFaceWriter(source, Contents({f"w{i}": TensorInfo.of(tensor) for i in range(48)}))
for name in writer.contents.tensors:
    writer.write(name, tensor)
writer.finish()
before = peak()
for target in ("isotrain", "orbax", "mlc", "dcp", "hf"):
    convert(source, source := Path(sys.argv[1], target), Options(target))
print(peak() - before, *{"jax", "tvm", "tensorstore", "transformers"} & sys.modules.keys())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_the_largest_tensor_and_no_other_framework_is_imported(tmp_path):
    command = [sys.executable, "-c", _PEAK_GROWTH, tmp_path]
    growth, *imported = subprocess.check_output(command, text=True, timeout=300).split()
    assert int(growth) < 40  # MiB, for 192 MiB in tensors of 4.
    assert imported == []


def test_a_url_is_not_taken_for_a_folder(source, ckpt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = ckpt("convert", source, "ftp://host/model", "--to", "hf")
    assert (result.code, "is a URL" in result.err) == (2, True)
    assert list(tmp_path.iterdir()) == [source]


def test_the_weights_of_two_runs_are_those_of_all_their_models(tmp_path, ckpt):
    for name, value in (("a.pt", 1.0), ("b.pt", 2.0)):
        models = {"model": {"w": torch.zeros(2)}, "model_1": {"w": torch.full((2,), value)}}
        torch.save(models, tmp_path / name)
    report = ckpt("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--weights-only", "--json").json
    assert (report["equal"], [found["name"] for found in report["different"]]) == (1, ["model_1/w"])
