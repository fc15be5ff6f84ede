"""The parsers that isotrain has of its own, as functions of bytes, each with valid examples.

Any input may be refused with an InputError. Any other exception is a fault.
"""

import io
import json
import warnings
from contextlib import suppress

import safetensors.torch
import torch
import xxhash
from torch.utils.serialization import config as serialization

from isotrain import InputError, Layout, config
from isotrain.formats import open_checkpoint
from isotrain.formats.summary import summarize


def _read(path):
    reader = open_checkpoint(path)
    summarize(reader)
    if sum(info.nbytes for info in reader.tensors.values()) < 2**20:
        reader.check()
        for name in reader.weights().tensors:
            reader.weights().read(name)


def manifest(data, folder):
    """With its checksum put right, or nothing would get past that."""
    with suppress(ValueError, RecursionError, AttributeError, TypeError):
        (body := json.loads(data)).pop("xxh3", None)
        text = json.dumps(body, separators=(",", ":")).encode()
        data = json.dumps(body | {"xxh3": xxhash.xxh3_64_hexdigest(text)}).encode()
    (folder / "data").write_bytes(bytes(16))
    (folder / "manifest.json").write_bytes(data)
    _read(folder / "manifest.json")


def safetensors_header(data, folder):
    """The header's length is put right, unless the input begins with a zero."""
    header, _, rest = data.partition(b"\n")
    whole = len(header).to_bytes(8, "little") + header + rest
    (folder / "a.safetensors").write_bytes(data[1:] if data[:1] == b"\0" else whole)
    _read(folder / "a.safetensors")


def torch_archive(data, folder):
    (folder / "a.pt").write_bytes(data)
    _read(folder / "a.pt")


def layout(data, _):
    parsed = Layout.parse(data.decode(errors="replace"))
    assert Layout.parse(str(parsed)) == parsed
    parsed.fitted(8)


def python_config(data, folder):
    (folder / "config.py").write_bytes(data)
    config.load(folder / "config.py")


def run(parser, data, folder):
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        parser(data, folder)


def _small_manifest():
    zeros = xxhash.xxh3_64_hexdigest(bytes(8))
    tags = {"$tuple": [1, {"$float": "inf"}, {"$range": [0, 2, 1]}, {"$bytes": "AA=="}]}
    values = {"a": tags, "b": {"$dict": [[1, {"$set": [2]}]]}, "c": {"$deque": [[1], 2]}}
    values |= {"d": {"$array": ["<u1", [1], {"$bytes": "AA=="}]}, "e": {"$complex": [0, 1]}}
    piece = {"offset": [0], "shape": [2], "file": 0, "start": 8, "xxh3": zeros}
    file = {"name": "data", "size": 16, "header_size": 8, "header_xxh3": zeros}
    optimizer = {"groups": [{"params": ["w"], "settings": {"lr": 1}}], "state": {"w": {"m": "w"}}}
    return {
        "format": "isotrain",
        "version": 1,
        "files": [file],
        "tensors": {"w": {"dtype": "float32", "shape": [2], "pieces": [piece]}},
        "values": values,
        "ranks": {"a": [0, 0]},
        "paths": {"w": ["w", 0]},
        "training": {"step": 1, "models": [{"w": "w"}], "optimizers": [optimizer]},
    }


def _archives():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2)).backward()
    optimizer.step()
    run = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    for state in (run, [torch.ones(2, 3).t()[1:], torch.Size([1])]):
        torch.save(state, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
        yield stream.getvalue()
        # Without checksums, so that a changed pickle is read.
        with serialization.patch({"save.compute_crc32": False}):
            torch.save(state, stream := io.BytesIO())
        yield stream.getvalue()


def _header():
    data = safetensors.torch.save({"a": torch.ones(2, 1), "b": torch.ones(()).half()}, {"k": "v"})
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end] + b"\n" + data[end:]


EXAMPLES = {
    manifest: lambda: [json.dumps(_small_manifest()).encode()],
    safetensors_header: lambda: [_header()],
    torch_archive: lambda: list(_archives()),
    layout: lambda: [
        b"dp=8,zero=1,replicas=2",
        b"tp=8,tp_mode=2.5d,depth=2",
        b"pp=2,schedule=1f1b",
    ],
    python_config: lambda: [
        b"from colossalai.amp import AMP_TYPE\nN = 2 * 2\nBATCH_SIZE = -N ** 2 % 3\n"
        b"parallel = dict(pipeline=2, tensor=dict(size=N, mode='2d'))\n"
        b"fp16 = {'mode': AMP_TYPE.NAIVE, **dict(initial_scale=2 ** 8)}\n"
        b"NUM_MICRO_BATCHES = N\ngradient_accumulation = 4\nclip_grad_norm = 1.\n"
    ],
}
