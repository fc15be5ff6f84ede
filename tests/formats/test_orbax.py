"""Against real Orbax, JAX and optax."""

import json
import shutil

import numpy as np
import pytest
import torch

from isotrain.errors import InputError
from isotrain.formats import CheckpointError, open_checkpoint
from tests.formats.helpers import (
    assert_identical,
    assorted,
    bits,
    network,
    read_all,
    save_dcp,
    save_hf,
    shared,
    to,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)
optax = pytest.importorskip("optax")
ocp = pytest.importorskip("orbax.checkpoint")
jnp, P = jax.numpy, jax.sharding.PartitionSpec


def on_mesh(*spec):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("data", "model"))
    return jax.sharding.NamedSharding(mesh, P(*spec))


def save(folder, tree, **storage):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**storage)) as checkpointer:
        checkpointer.save(folder, tree)
    return folder


def restore(folder, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, target)


def by_name(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def assert_same_arrays(tensors, arrays):
    assert tensors.keys() == arrays.keys()
    for name, tensor in tensors.items():
        array = np.asarray(arrays[name])
        assert (f"torch.{array.dtype}", array.shape) == (str(tensor.dtype), tensor.shape), name
        assert array.tobytes() == bits(tensor), name


def nested(named):
    tree = {}
    for name, tensor in named:
        layer, kind = name.split(".")
        tree.setdefault(layer, {})[kind] = jnp.array(tensor.detach().numpy())
    return tree


def test_orbax_restores_what_we_write(tmp_path, monkeypatch):
    monkeypatch.setattr("isotrain.formats.orbax.arrays.MAX_CHUNK_BYTES", 150)
    source = save_hf(tmp_path / "in", assorted())
    (source / "config.json").write_text("{}")
    assert_same_arrays(assorted(), by_name(restore(to(source, tmp_path / "out", "orbax"))))


def test_orbax_restores_it_onto_four_devices_and_as_a_managers_step(tmp_path):
    tensors = {"a.w": torch.randn(8, 6), "a.b": torch.randn(8).bfloat16()}
    out = to(save_hf(tmp_path / "in", tensors), tmp_path / "run/7/default", "orbax")
    w = jax.ShapeDtypeStruct((8, 6), jnp.float32, sharding=on_mesh("data", "model"))
    b = jax.ShapeDtypeStruct((8,), jnp.bfloat16, sharding=on_mesh(("data", "model")))
    restored = restore(out, {"a": {"w": w, "b": b}})
    assert [shard.data.shape for shard in restored["a"]["w"].addressable_shards] == [(4, 3)] * 4
    assert_same_arrays(tensors, by_name(restored))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        again = manager.restore(7, args=ocp.args.StandardRestore(restored))
    assert_same_arrays(tensors, by_name(again))


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_we_read_what_orbax_writes(tmp_path, use_ocdbt, use_zarr3, ckpt):
    numbers = np.random.default_rng(0).standard_normal((3, 8, 6), dtype=np.float32)
    tree = {
        "stack": jax.device_put(numbers, on_mesh(None, "data", "model")),
        "list": [numbers[0].astype(jnp.bfloat16), np.zeros((2, 2), np.int8)],
        "step": 3,
    }
    out = save(tmp_path / "out", tree, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    assert_same_arrays(read_all(out), by_name(tree))
    reader = open_checkpoint(out)
    for layer in (0, 1, 2, 0):
        for box in [(slice(layer, layer + 1),), (slice(layer, 3), slice(1, 3), slice(2, 5))]:
            assert np.array_equal(reader.read("stack", box), numbers[box])
    assert "mesh(data=2, model=2) P(None, data, model)" in ckpt("inspect", out).out


def test_structure_and_odd_leaves_survive_other_formats(tmp_path):
    ones = np.ones(2, np.float32)
    tree = {"a.b": ones, "list": [None, ones, {}], "text": "hi", "none": None, "x/y": ones, "n": 3}
    path = save(tmp_path / "start", tree)
    for number, target in enumerate(("isotrain", "dcp", "orbax")):
        path = to(path, tmp_path / str(number), target)
    with ocp.PyTreeCheckpointer() as checkpointer:
        np.testing.assert_equal(checkpointer.restore(path), tree)


def test_selecting_from_a_list_keeps_its_places(tmp_path):
    source = save(tmp_path / "in", {"list": [np.ones(1), np.ones(2), np.ones(3)]})
    out = to(source, tmp_path / "out", "orbax", select=["list.2"])
    np.testing.assert_equal(restore(out), {"list": [None, None, np.ones(3)]})


def test_a_manager_gives_its_newest_finished_step(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10):
            items = {name: ocp.args.StandardSave({"w": np.full(2, step)}) for name in ("a", "b")}
            manager.save(step, args=ocp.args.Composite(**items))
    shutil.copytree(tmp_path / "9", tmp_path / "11.orbax-checkpoint-tmp")
    shutil.copytree(tmp_path / "9", tmp_path / "12", ignore=shutil.ignore_patterns("commit_*"))
    (tmp_path / "12/_CHECKPOINT_METADATA").write_text('{"init_timestamp_nsecs": 1}')
    assert_identical(read_all(tmp_path), dict.fromkeys(["a.w", "b.w"], torch.tensor([10, 10])))
    shutil.rmtree(tmp_path / "9")
    shutil.rmtree(tmp_path / "10")
    for path in (tmp_path, tmp_path / "11.orbax-checkpoint-tmp"):
        with pytest.raises(CheckpointError, match="finished"):
            open_checkpoint(path)


def test_devices_that_this_machine_lacks_do_not_matter(tmp_path):
    out = save(tmp_path / "out", {"w": jnp.arange(3.0)})
    (out / "_sharding").write_text((out / "_sharding").read_text().replace("cpu:0", "cuda:5"))
    assert open_checkpoint(out).placement("w") == "cuda:5"
    assert restore(to(out, tmp_path / "portable", "orbax"))["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("storage", "lost"),
    [
        ({"use_ocdbt": False}, "w/0.0"),
        ({"use_ocdbt": False, "use_zarr3": True}, "w/c/0/1"),
        ({}, "ocdbt.process_0/d/*"),
    ],
)
def test_a_lost_chunk_is_an_error_and_not_zeros(tmp_path, ckpt, storage, lost):
    numbers = np.random.default_rng(0).standard_normal((64, 64), dtype=np.float32)
    out = save(tmp_path / "in", {"w": jax.device_put(numbers, on_mesh("data", "model"))}, **storage)
    file = max(out.glob(lost), key=lambda path: path.stat().st_size)
    file.unlink()
    result = ckpt("check", out)
    assert result.code == 1
    assert str(file.relative_to(out)) in result.out
    assert ckpt("convert", out, tmp_path / "out", "--to", "hf").code == 2
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [2**50]}, "the limit is 1 TiB"),
        ({"shape": [2**37]}, "more than this machine's memory"),
        ({"chunks": [2**37]}, "more than this machine's memory"),
        ({"shape": [2**27]}, "lacks the last chunk"),
    ],
)
def test_absurd_shapes(tmp_path, changes, message):
    out = save(tmp_path / "out", {"w": np.ones(2)}, use_ocdbt=False)
    header = out / "w/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | changes))
    with pytest.raises(CheckpointError, match=message):
        read_all(out)


def test_what_orbax_cannot_hold_is_refused(tmp_path):
    for name, tensor in (("empty", torch.ones(0)), ("../out", torch.ones(1))):
        with pytest.raises(InputError, match="Orbax cannot"):
            to(save_hf(tmp_path / "in", {name: tensor}), tmp_path / "out", "orbax")


def next_update(optimizer, state, model):
    gradients = nested((name, p.grad) for name, p in model.named_parameters())
    updates, opt_state = optimizer.update(gradients, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state, "step": state["step"] + 1}


def fresh_state(optimizer, model):
    params = nested(model.named_parameters())
    return {"params": params, "opt_state": optimizer.init(params), "step": jnp.array(0)}


def assert_same_weights(state, model):
    for name, parameter in model.named_parameters():
        found = by_name(state["params"])[name]
        np.testing.assert_allclose(found, parameter.detach(), rtol=0, atol=1e-5)


def test_a_torch_adamw_run_continues_under_optax(tmp_path):
    model = network()
    adamw = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)
    train(model, adamw, 3)
    source = to(save_dcp(tmp_path / "dcp", model, adamw), tmp_path / "native", "isotrain")
    optimizer = optax.adamw(0.1, weight_decay=0.1)
    state = restore(to(source, tmp_path / "orbax", "orbax"), fresh_state(optimizer, network(1)))
    assert state["step"] == state["opt_state"][0].count == 3
    train(model, adamw, 1, start=3)
    assert_same_weights(next_update(optimizer, state, model), model)


def test_an_optax_run_continues_under_torch_and_goes_back(tmp_path, ckpt):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    schedule = optax.constant_schedule(0.1)
    optimizer = optax.chain(optax.clip_by_global_norm(1e9), optax.adamw(schedule, weight_decay=0.1))
    guide = network()
    guide_adamw = torch.optim.AdamW(guide.parameters(), lr=0.1, weight_decay=0.1)
    state = fresh_state(optimizer, guide)
    for step in range(2):
        train(guide, guide_adamw, 1, start=step)
        state = next_update(optimizer, state, guide)
    original = save(tmp_path / "original", state)
    converted = to(original, tmp_path / "dcp", "dcp")
    assert ckpt("diff", original, converted).code == 0

    model = network(1)
    adamw = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)
    loaded = dict(zip(("model", "optimizer"), get_state_dict(model, adamw), strict=True))
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)  # optax stores no settings.
    dcp.load(loaded, checkpoint_id=converted, planner=planner, no_dist=True)
    set_state_dict(
        model, adamw, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    train(model, adamw, 1, start=2)
    assert_same_weights(next_update(optimizer, state, model), model)

    unchanged = restore(to(converted, tmp_path / "back", "orbax"), state)
    assert_same_arrays(read_all(original), by_name(unchanged))
    later = save_dcp(tmp_path / "later", model, adamw)
    state = restore(to(later, tmp_path / "like", "orbax", like=original), state)
    assert state["opt_state"][1][2].count == state["step"] == 3
    assert_same_weights(state, model)
    with pytest.raises(InputError, match="differ from --like"):
        to(later, tmp_path / "unlike", "orbax", like=original, rules=["to-flax"])


def test_another_optimizer_keeps_torchs_layout(tmp_path, ckpt):
    model = network()
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    train(model, sgd, 1)
    source = save_dcp(tmp_path / "dcp", model, sgd)
    assert "not that of Adam" in ckpt("convert", source, tmp_path / "orbax", "--to", "orbax").err
    assert restore(tmp_path / "orbax")["optimizer"]["param_groups"][0]["lr"] == 0.1
    back = to(tmp_path / "orbax", tmp_path / "back", "dcp")
    assert open_checkpoint(back).contents.training == open_checkpoint(source).contents.training
    assert ckpt("diff", source, back).code == 0


@pytest.mark.parametrize(
    "case", ["manager", "mesh_ocdbt_zarr2", "mesh_plain_zarr3", "odd_leaves", "train_state_single"]
)
def test_samples_read_exactly(case, tmp_path):
    folder = shared(f"orbax/{case}")
    described = json.loads((folder / "expected.json").read_text())
    values = np.load(folder / "expected.npz")
    for key, description in described.items():
        step, name = (key[0], "w") if case == "manager" else ("", key)
        reader = open_checkpoint(folder / "ckpt" / step)
        if "string" in description:
            assert reader.contents.values[name] == description["string"]
            continue
        tensor = reader.read(name)
        assert str(tensor.dtype) == f"torch.{description['dtype']}"
        assert list(tensor.shape) == description["shape"]
        assert tensor.tolist() == values[key].tolist()
    tensors = read_all(folder / "ckpt")
    arrays = {key for key in described if "shape" in described[key]}
    assert tensors.keys() == ({"w"} if case == "manager" else arrays)
    assert_identical(read_all(to(folder / "ckpt", tmp_path / "hf", "hf")), tensors)
    native = to(folder / "ckpt", tmp_path / "native", "isotrain")
    assert_identical(read_all(to(native, tmp_path / "back", "orbax")), tensors)


def test_a_lone_sharding_file(ckpt, tmp_path):
    file = shared("orbax/paligemma/_sharding")
    for path in (file, file.parent):
        tensors = ckpt("inspect", path, "--json").json["tensors"]
        assert len(tensors) == 111
        assert {tensor["placement"] for tensor in tensors} == {"cuda:0"}
    assert "opt_state.1.0.mu.value_head_out.kernel" in ckpt("inspect", file).out
    assert ckpt("check", file).code == 1
    assert ckpt("diff", file, file).code == 2
    assert ckpt("convert", file, tmp_path / "out", "--to", "hf").code == 2
