"""Every format through the Engine, on real ranks that each hold only a part."""

import warnings

import pytest
import torch

from isotrain import Engine, IsotrainWarning
from isotrain.formats.convert import TARGETS
from tests.formats.helpers import (
    assert_identical,
    network,
    read_all,
    save_accelerate,
    save_dcp,
    tiny_llama,
    to,
    train,
)
from tests.harness import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def load_each(paths, build):
    engine, loaded = Engine("zero=3"), []
    model = engine.prepare(build())
    for path in paths["others"]:
        engine.load_weights(model, paths["blank"])
        engine.load_weights(model, path)
        loaded.append(engine.get_state_dict(model))
    return loaded


def test_load_weights_from_every_format(tmp_path):
    def build():
        return tiny_llama(tie_word_embeddings=True)

    build().save_pretrained(tmp_path / "blank")
    model = build()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    source = tmp_path / "source"
    model.save_pretrained(source)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    paths = [to(source, tmp_path / target, target) for target in TARGETS]
    paths += [
        tmp_path / "pytorch_model.bin",
        save_accelerate(tmp_path / "accelerate", model, torch.optim.AdamW(model.parameters())),
        to(source, tmp_path / "q0", "mlc", quantize="q0f32"),
        to(source, tmp_path / "q4", "mlc", quantize="q4f32_1"),
    ]
    given = {"blank": tmp_path / "blank", "others": paths}
    *lossless, quantized = run_ranks(load_each, 2, given, build)[0]
    for loaded in lossless:
        assert_identical(loaded, model.state_dict())
    del quantized["lm_head.weight"]
    assert_identical(quantized, read_all(paths[-1]))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.1)


def resume_each(paths, root):
    results = []
    for path in paths:
        engine, model = Engine("zero=3"), network(1)
        model, optimizer = engine.prepare(model, adamw(model))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", IsotrainWarning)  # They hold no random state.
            engine.load_state(path)
        rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(2))
        for batch in engine.prepare(torch.utils.data.DataLoader(rows, batch_size=8)):
            engine.backward(model(batch).square().mean())
        optimizer.step()
        results.append((engine.step, engine.get_state_dict(model)))
    engine.save_state(root)
    return results


def test_runs_of_other_frameworks_resume_and_leave_again(tmp_path, ckpt):
    model = network()
    optimizer = adamw(model)
    train(model, optimizer, 2)
    dcp = save_dcp(tmp_path / "dcp", model, optimizer)
    accelerate = save_accelerate(tmp_path / "accelerate", model, optimizer, scheduler=False)
    paths = [dcp, accelerate, to(dcp, tmp_path / "orbax", "orbax")]
    paths += [to(path, path.with_suffix(".native"), "isotrain") for path in paths]
    results = run_ranks(resume_each, 2, paths, tmp_path / "run")[0]
    train(model, optimizer, 1, start=2)
    for step, weights in results:
        assert step == 3
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-5)
    assert_identical(read_all(to(tmp_path / "run", tmp_path / "hf", "hf")), results[-1][1])
    reference = to(save_dcp(tmp_path / "reference", model, optimizer), tmp_path / "a", "orbax")
    ours = to(tmp_path / "run", tmp_path / "b", "orbax")
    assert read_all(ours)["opt_state.0.count"] == 3
    assert ckpt("diff", reference, ours, "--atol", 1e-5).code == 0


def save_tied(folder):
    engine, model = Engine(), tiny_llama(tie_word_embeddings=True)
    model, optimizer = engine.prepare(model, adamw(model))
    tokens = torch.arange(8).view(1, 8)
    engine.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
    engine.save_state(folder / "run")
    engine.save_model(model, folder / "model")


def test_a_tied_weight_leaves_under_one_name(tmp_path, ckpt):
    run_ranks(save_tied, 1, tmp_path)
    run, model = tmp_path / "run", tmp_path / "model"
    assert_identical(read_all(to(run, tmp_path / "hf", "hf")), read_all(model))
    assert ckpt("diff", run, model).code == 0
    assert ckpt("diff", to(run, tmp_path / "orbax", "orbax"), model).code == 0
    assert ckpt("diff", to(run, tmp_path / "mlc", "mlc", quantize="q0f32"), model).code == 0
