"""DCP, Accelerate and torch.save, against the libraries that write them."""

import json
import pickle
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from isotrain.errors import InputError
from isotrain.extras import zstd
from isotrain.formats import CheckpointError, open_checkpoint
from tests.formats.helpers import (
    assert_identical,
    assorted,
    network,
    read_all,
    save_accelerate,
    save_dcp,
    save_hf,
    to,
    train,
)
from tests.harness import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def trained(steps=2):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    train(model, optimizer, steps)
    return model, optimizer


def assert_holds(path, model, optimizer):
    reader = open_checkpoint(path)
    weights, (stored,) = reader.weights(), reader.contents.training.optimizers
    assert_identical({name: weights.read(name) for name in weights.tensors}, model.state_dict())
    assert not stored.by_position
    for name, parameter in model.named_parameters():
        slots = {slot: reader.read(key) for slot, key in stored.state[name].items()}
        assert_identical(slots, optimizer.state[parameter])


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_model_bin(tmp_path, zipped):
    tensors = assorted()
    if not zipped:
        del tensors["fp8"], tensors["codes"]
    base = tensors["layers.0.weight"]
    tensors |= {"tied": base, "view": base[1:, ::2].transpose(0, 2), "p": nn.Parameter(base * 2)}
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_identical(read_all(tmp_path), tensors)
    box = (slice(1, 3), slice(0, 2), slice(1, 4))
    assert torch.equal(open_checkpoint(tmp_path).read("view", box), tensors["view"][box])


def test_sharded_pytorch_model_bin(tmp_path):
    tensors = {"a": torch.randn(2), "b": torch.randn(3)}
    for name, tensor in tensors.items():
        torch.save({name: tensor}, tmp_path / f"{name}.bin")
    index = {"weight_map": {name: f"{name}.bin" for name in tensors}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert_identical(read_all(tmp_path), tensors)


def test_values_keep_their_meaning(tmp_path):
    values = {"milestones": Counter([3, 3, 7]), "betas": (0.9, 0.99), "lr": np.float64(0.1)}
    torch.save({"w": torch.ones(1), "raw": b"\xff", **values}, tmp_path / "state.pt")
    assert open_checkpoint(tmp_path / "state.pt").contents.values == {"raw": b"\xff", **values}


def test_torch_loads_our_dcp_with_its_optimizer(tmp_path):
    model, optimizer = trained()
    source = save_dcp(tmp_path / "theirs", model, optimizer)
    assert_holds(source, model, optimizer)
    ours = to(to(source, tmp_path / "native", "isotrain"), tmp_path / "ours", "dcp")
    other = network(1)
    weights, state = get_state_dict(other, torch.optim.AdamW(other.parameters(), lr=5.0))
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=ours, no_dist=True)
    expected_weights, expected_state = get_state_dict(model, optimizer)
    assert_identical(weights, expected_weights)
    assert state["param_groups"] == expected_state["param_groups"]
    torch.testing.assert_close(state["state"], expected_state["state"], rtol=0, atol=0)


def reshard_through_dcp(ours, theirs):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (3,))
    shapes = {"rows": ((7, 4), 0), "columns": ((2, 5), 1), "short": ((2,), 0)}
    state = {n: distribute_tensor(torch.zeros(s), mesh, [Shard(d)]) for n, (s, d) in shapes.items()}
    dcp.load(state, checkpoint_id=ours)
    dcp.save(state, checkpoint_id=theirs)


def save_in_other_ways(folder, tensors):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (3,))
    state = {name: distribute_tensor(t, mesh, [Shard(t.ndim - 1)]) for name, t in tensors.items()}
    state["whole"] = torch.ones(2)
    dcp.save(state | {"step": 3}, checkpoint_id=folder / "alone", use_collectives=False)
    writer = dcp.HuggingFaceStorageWriter(str(folder / "shards"), save_distributed=True)
    dcp.save(state, storage_writer=writer)


def test_dcp_without_a_common_index(tmp_path):
    tensors = {"columns": torch.randn(2, 5), "short": torch.randn(2)}
    run_ranks(save_in_other_ways, 3, tmp_path, tensors)
    for name in ("alone", "shards"):
        assert_identical(read_all(tmp_path / name), tensors | {"whole": torch.ones(2)})
    assert open_checkpoint(tmp_path / "alone").contents.values == {"step": 3}
    (tmp_path / "alone/__2.metadata").unlink()
    with pytest.raises(CheckpointError, match=r"__2\.metadata: is missing"):
        open_checkpoint(tmp_path / "alone")
    next(tmp_path.glob("shards/shard-00002*")).unlink()
    with pytest.raises(CheckpointError, match="do not make up 'columns'"):
        open_checkpoint(tmp_path / "shards")


def test_dcp_compressed_with_zstd(tmp_path):
    # Stands in for torch's own extension, which needs one more package to write the same stream.
    extension = Mock(transform_to=lambda out: zstd.ZstdFile(out, "w"))
    extension.get_descriptor.return_value = "stream.zstd/1"
    writer = dcp.FileSystemWriter(tmp_path, _extensions=[extension])
    dcp.save({"w": torch.arange(999.0), "step": 3}, storage_writer=writer, no_dist=True)
    assert_identical(read_all(tmp_path), {"w": torch.arange(999.0)})
    assert open_checkpoint(tmp_path).contents.values == {"step": 3}


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"])
def test_the_narrowest_dtypes_go_through_every_torch_format(name, tmp_path, ckpt):
    data = torch.arange(6, dtype=torch.uint8).view(2, 3)
    state = {"w": data.view(getattr(torch, name))}
    save_file(state, tmp_path / "a.safetensors")
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    for source in ("a.safetensors", "dcp"):
        (entry,) = ckpt("inspect", tmp_path / source, "--json").json["tensors"]
        assert (entry["dtype"], entry["shape"]) == (name, [2, 3])
        native = to(tmp_path / source, tmp_path / f"{source}.native", "isotrain")
        found = load_file(to(native, tmp_path / f"{source}.hf", "hf") / "model.safetensors")["w"]
        assert (found.dtype, found.view(torch.uint8).tolist()) == (state["w"].dtype, data.tolist())


def test_dcp_on_three_ranks_both_ways(tmp_path):
    tensors = {"rows": torch.randn(7, 4), "columns": torch.randn(2, 5), "short": torch.randn(2)}
    ours, theirs = to(save_hf(tmp_path / "in", tensors), tmp_path / "ours", "dcp"), tmp_path / "x"
    run_ranks(reshard_through_dcp, 3, ours, theirs)
    assert_identical(read_all(theirs), tensors)
    reader, box = open_checkpoint(theirs), (slice(1, 2), slice(1, 5))
    assert reader.placement("columns") == "3 chunks"
    assert torch.equal(reader.read("columns", box), tensors["columns"][box])

    metadata = pickle.loads((theirs / ".metadata").read_bytes())
    metadata.state_dict_metadata["rows"].chunks[1].offsets = torch.Size([2, 0])
    (theirs / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match="chunks that do not make up 'rows'"):
        open_checkpoint(theirs)


def test_hf_takes_all_of_a_tree_unless_asked_for_the_weights(tmp_path, ckpt):
    model, optimizer = trained(257)
    source = save_dcp(tmp_path / "dcp", model, optimizer)
    result = ckpt("convert", source, tmp_path / "all", "--to", "hf", "--dtype", "bf16")
    assert "optimizer.param_groups.0.lr" in result.err
    tensors = read_all(tmp_path / "all")
    assert tensors["model.0.weight"].dtype == torch.bfloat16
    assert tensors["optimizer.state.0.weight.step"] == 257
    weights = to(source, tmp_path / "weights", "hf", weights_only=True)
    assert_identical(read_all(weights), model.state_dict())
    assert ckpt("diff", source, weights, "--json").json["scope"] == "weights"


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_accelerate_is_never_given_guessed_names(tmp_path, ckpt, safe_serialization):
    model = network()
    order = sorted(dict(model.named_parameters()), key=lambda name: "weight" in name)[::-1]
    parameters = [model.get_parameter(name) for name in order]
    optimizer = torch.optim.AdamW([{"params": parameters[:3]}, {"params": parameters[3:]}])
    train(model, optimizer, 2)
    source = tmp_path / "checkpoints/checkpoint_10"
    save_accelerate(source, model, optimizer, safe_serialization=safe_serialization)
    reader = open_checkpoint(source.parent)
    assert (reader.format, reader.contents.training.step) == ("accelerate", 2)
    assert reader.contents.training.optimizers[0].by_position
    assert reader.contents.values["scheduler"]["milestones"] == {5: 1}
    assert_identical(read_all(to(source, tmp_path / "hf", "hf")), model.state_dict())
    native = to(source, tmp_path / "native", "isotrain")
    assert_identical(read_all(to(native, tmp_path / "hf2", "hf")), model.state_dict())
    assert "--param-order" in ckpt("convert", native, tmp_path / "orbax", "--to", "orbax").err

    names = tmp_path / "names.txt"
    names.write_text("\r\n".join([*order, ""]), encoding="utf-8-sig")
    assert_holds(to(native, tmp_path / "named", "dcp", param_order=names), model, optimizer)
    names.write_text("\n".join(order[::-1]))
    with pytest.raises(InputError, match="but its state has the shape"):
        to(source, tmp_path / "wrong", "dcp", param_order=names)


def test_accelerate_is_named_where_that_is_certain(tmp_path):
    named, distinct = network(), nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    for model, parameters in ((named, named.named_parameters()), (distinct, distinct.parameters())):
        optimizer = torch.optim.AdamW(list(parameters)[::-1])
        train(model, optimizer, 1)
        folder = save_accelerate(tmp_path / str(len(model)), model, optimizer)
        assert_holds(folder, model, optimizer)


def test_accelerate_with_two_models(tmp_path, ckpt):
    second = network(1)
    source = save_accelerate(tmp_path / "in", *trained(), second)
    assert "first of 2 models" in ckpt("convert", source, tmp_path / "first", "--to", "hf").err
    assert_identical(read_all(to(source, tmp_path / "second", "hf", model=1)), second.state_dict())


def test_accelerates_sharded_fsdp_layout(tmp_path):
    model, optimizer = trained()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "pytorch_model_fsdp_0", no_dist=True)
    dcp.save({"optimizer": state}, checkpoint_id=tmp_path / "optimizer_0", no_dist=True)
    assert_holds(tmp_path, model, optimizer)


class Touch:
    """Unpickling one makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.quick
@pytest.mark.parametrize("name", [".metadata", "pytorch_model.bin", "optimizer.bin"])
@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_never_run_code(tmp_path, ckpt, name, zipped):
    folder, payload = tmp_path / "in", {"x": Touch(tmp_path / "ran")}
    folder.mkdir()
    if name == "optimizer.bin":
        save_hf(folder, {"w": torch.ones(1)})
    if zipped and name != ".metadata":
        torch.save(payload, folder / name)
    else:
        (folder / name).write_bytes(pickle.dumps(payload))
    result = ckpt("inspect", folder)
    assert result.code == 2
    assert name in result.err
    assert "allow-list" in result.err
    assert not (tmp_path / "ran").exists()


def test_a_foreign_object_beside_dcps_tensors_is_left_out(tmp_path, ckpt):
    state = {"w": torch.ones(1), "loader": Touch(tmp_path / "ran")}
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    result = ckpt("convert", tmp_path / "in", tmp_path / "out", "--to", "hf")
    assert result.code == 0
    assert "'loader' was left out" in result.err
    assert not (tmp_path / "ran").exists()
