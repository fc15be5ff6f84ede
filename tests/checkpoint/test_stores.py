"""Checkpoints at s3:// URLs, on moto, and what happens when requests go wrong."""

import itertools
import os
import random
import traceback

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import isotrain
from isotrain.accelerate import Accelerator
from isotrain.accelerate.utils import ProjectConfiguration
from isotrain.errors import InputError, IsotrainError, IsotrainWarning
from isotrain.formats import CheckpointError, open_checkpoint
from isotrain.formats.files import copy_file, files_under, locate
from tests import stores
from tests.checkpoint.kills import kill_and_restart
from tests.checkpoint.runs import Box, build, from_step, train
from tests.formats import helpers
from tests.harness import PlainPyTorch, assert_close, on_host, run_engine, run_ranks, weights
from tests.trainer import test_recipes

pytestmark = pytest.mark.cpu("tests requests, not devices")


@pytest.fixture(scope="module")
def server():
    with stores.moto() as port:
        yield port


@pytest.fixture
def store(server):
    with stores.Proxy(server) as proxy:
        proxy.url = proxy.new_bucket()
        yield proxy


def objects(url):
    """Less the claim of the job that saves there."""
    names = (str(file.relative_to(locate(url))) for file in files_under(locate(url)))
    return sorted(name for name in names if ".job-" not in name)


def large(engine, width=1200):
    """At zero=3 on two ranks, each data file takes several parts."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3)))
    model, optimizer = engine.prepare(model, torch.optim.Adam(model.parameters()))
    for batch in engine.prepare(DataLoader(torch.randn(2, width), 2)):
        engine.backward(model(batch).square().mean())
        optimizer.step()
    return model


@pytest.mark.quick
def test_a_run_resumes_from_a_store_in_its_own_layout_and_in_others(store):
    root = f"{store.url}/my runs/a+b"

    def case():
        unbroken = train(isotrain.Engine("zero=3"))
        train(engine := isotrain.Engine("zero=3"), save=root, stop=3, blocking=False)
        engine.wait_for_save()
        assert_close(train(isotrain.Engine("zero=3"), root), from_step(unbroken, 3), 0)
        engine = isotrain.Engine()
        build(engine)
        assert str(engine.load_state(root)) == f"{root}/step-00000003"
        assert engine.load_state(f"{store.url}/none", missing_ok=True) is None
        return [train(isotrain.Engine(layout), root) for layout in ("zero=1", "tp=2", "zero=0")]

    expected = from_step(on_host(train(PlainPyTorch())), 3)
    for result in run_ranks(case, 2, env=store.variables)[0]:
        assert_close(result, expected)


def test_each_rank_downloads_its_own_part_once_and_in_few_requests(store):
    def save(engine):
        large(engine)
        engine.save_state(store.url)
        return sum(file.stat().st_size for file in files_under(locate(store.url)))

    def load(engine):
        model = nn.Sequential(*(nn.Linear(1200, 1200) for _ in range(3)))
        engine.prepare(model, torch.optim.Adam(model.parameters()), DataLoader(torch.ones(2), 2))
        engine.load_state(store.url)

    size = run_engine(save, "dp=2,zero=3", env=store.variables)[0]
    store.requests.clear()
    run_engine(load, "dp=2,zero=3", env=store.variables)
    assert 0.99 * size < sum(request.received for request in store.requests) < 1.01 * size
    assert len(store.requests) < 80


def test_damage_in_a_store_is_found_before_anything_changes(store):
    def spoil(folder, how):
        file = next(folder.glob("rank-00001*"))
        data = bytearray(file.read_bytes())
        for at in range(8 + int.from_bytes(data[:8], "little"), len(data)):
            data[at] ^= 1
        file.write_bytes({"flipped": bytes(data), "short": bytes(data[:-1])}[how])

    def case():
        train(isotrain.Engine("zero=3"), save=store.url)
        engine = isotrain.Engine("zero=1")
        model, *_ = build(engine, seed=5)
        before, root = weights(model), locate(store.url)
        if engine.is_main_process:
            spoil(root / "step-00000008", "flipped")
            spoil(root / "step-00000007", "short")
            (root / "step-00000006/manifest.json").unlink()
        for step, problem in ((8, "checksum of"), (7, "is cut short"), (6, "json: is missing")):
            with pytest.raises(
                CheckpointError, match=rf"{store.url}/step-0000000{step}.*{problem}"
            ):
                engine.load_state(root / f"step-{step:08}")
            assert_close(weights(model), before, 0)
        with pytest.warns(IsotrainWarning, match="Resuming from s3://.*/step-00000005"):
            engine.load_state(store.url)
        assert engine.step == 5

    run_ranks(case, 2, env=store.variables)


def test_throttling_resets_and_lost_answers_lose_nothing(store):
    rng, seen = random.Random(0), set()

    def spoil(request):
        """The first of each kind of write loses its answer. After that, some of everything."""
        kind = request.method, "uploadId" in request.path, "manifest" in request.path
        if request.method != "GET" and kind not in seen:
            seen.add(kind)
            return "lost"
        return rng.choice([503, 429, "reset", "lost", "cut"]) if rng.random() < 0.15 else None

    def case(engine):
        model = large(engine)
        expected = weights(model)
        for engine.step in (1, 2, 2):
            engine.save_state(store.url, keep=1)
        with torch.no_grad():
            model[0].weight.zero_()
        engine.load_state(store.url)
        assert_close(weights(model), expected, 0)
        return objects(store.url)

    store.spoil = spoil
    left = run_engine(case, "dp=2,zero=3", env=store.variables)[0]
    assert [name[:18] for name in left] == [f"step-00000002/{x}" for x in ("mani", "rank", "rank")]
    assert {request.fault for request in store.requests} >= {503, "reset", "lost", "cut"}
    assert ("POST", True, False) in seen


def test_a_refusing_store_is_neither_damage_nor_absence_and_shows_no_credential(store, tmp_path):
    refused = tmp_path / "refused"
    store.spoil = lambda r: 403 if refused.exists() and refused.read_text() in r.path else None

    def case(engine):
        engine.prepare(nn.Linear(2, 2))
        engine.save_state(store.url)
        engine.step += 1
        for part, call in [
            ("rank-", lambda: engine.save_state(store.url, keep=1)),
            ("rank-", lambda: engine.load_state(store.url, missing_ok=True)),
            ("/", lambda: engine.load_state(store.url, missing_ok=True)),
            ("/", lambda: engine.load_state("gs://bucket/run", missing_ok=True)),
            ("/", lambda: engine.load_state("az://bucket/run", missing_ok=True)),
            ("nothing", lambda: engine.load_state("s3://no-such-bucket", missing_ok=True)),
            ("nothing", lambda: engine.save_state("s3://id:dummy-secret-key@bucket/run")),
            ("nothing", lambda: engine.save_state("az://bucket/run?sig=dummy-secret-key")),
        ]:
            refused.write_text(part)
            with pytest.raises(
                IsotrainError, match=r"A request for|environment variables"
            ) as caught:
                call()
            said = "".join(traceback.format_exception(caught.value.with_traceback(None)))
            assert not isinstance(caught.value, CheckpointError)
            assert not any(secret in said for secret in stores.SECRETS.values()), said
        refused.unlink()
        assert {name[:13] for name in objects(store.url)} == {"step-00000000"}
        stored = b"".join(file.read_bytes() for file in files_under(locate(store.url)))
        assert b"dummy" not in stored

    run_engine(case, "dp=1", env=store.variables)


def test_a_commit_that_arrives_after_it_was_given_up_finds_its_data(store):
    def save(engine, state):
        engine.register_for_checkpointing(Box(state))
        large(engine, 4)
        engine.save_state(store.url)

    def fail(engine):
        with pytest.raises(IsotrainError, match=r"manifest\.json failed.*400"):
            save(engine, "new")

    def read():
        reader = open_checkpoint(store.url)
        return reader.check(), reader.contents.values["object"]

    run_engine(lambda engine: save(engine, "old"), "dp=1", env=store.variables)
    store.spoil = lambda r: "late" if r.method == "PUT" and "manifest" in r.path else None
    run_engine(fail, "dp=1", env=store.variables)
    assert run_ranks(read, 1, env=store.variables) == [([], "old")]
    assert store.release()[0] == 200
    assert run_ranks(read, 1, env=store.variables) == [([], "new")]


def test_kills_while_saving_to_a_store_lose_nothing(store, tmp_path):
    tally = kill_and_restart(tmp_path, 2, 0, 64, store.url, store.variables)
    assert (tally.kills, tally.losses) == (2, [])


def test_a_model_in_a_store_is_replaced_whole_and_transformers_opens_it(store, tmp_path):
    url, fails = f"{store.url}/model", tmp_path / "fails"
    store.spoil = lambda r: 403 if fails.exists() and "model-00003" in r.path else None

    def case(engine):
        model = engine.prepare(helpers.tiny_llama())
        other = engine.prepare(helpers.tiny_llama())

        def save(shard_bytes):
            isotrain.checkpoint.save_model(
                engine.checkpointer.models[0], engine.mesh, url, shard_bytes
            )

        for shard_bytes in (10**9, 40_000, 40_000, 10**9, 40_000):
            with torch.no_grad():
                model.lm_head.weight.add_(1)
            save(shard_bytes)
            engine.load_weights(other, url)
            assert_close(weights(other), expected := weights(model), 0)
            assert len(objects(url)) == (3 if shard_bytes == 10**9 else 10)
        with torch.no_grad():
            model.model.embed_tokens.weight.add_(1)
        fails.touch()
        with pytest.raises(IsotrainError, match="403"):
            save(40_000)
        engine.wait_for_everyone()
        fails.unlink(missing_ok=True)
        engine.load_weights(other, url)
        assert_close(weights(other), expected, 0)
        save(40_000)
        for file in files_under(locate(url)) if engine.is_main_process else ():
            copy_file(file, tmp_path / file.name)
        return weights(model)

    expected = run_engine(case, "dp=2,zero=3", env=store.variables)[0]
    assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), expected, 0
    )


def test_every_format_is_converted_to_a_store_and_read_from_it(store, tmp_path):
    tensors = {name: t for name, t in helpers.assorted().items() if t.dtype.is_floating_point}
    tensors = {name: t.float() for name, t in tensors.items()} | {"a": torch.ones(3).half()}
    source = helpers.save_hf(tmp_path / "source", tensors)
    for name, zipped in (("new.pt", True), ("legacy.pt", False)):
        torch.save(tensors, tmp_path / name, _use_new_zipfile_serialization=zipped)

    def case():
        os.chdir(tmp_path)
        url = f"{store.url}/out"
        for target, force in zip(
            ("hf", "isotrain", "dcp", "orbax", "mlc", "hf"), itertools.count()
        ):
            helpers.to(source, url, target, force=bool(force))
            helpers.assert_identical(helpers.read_all(url), tensors)
            assert open_checkpoint(url).check() == []
            local = helpers.to(url, tmp_path / f"{target}{force}", target)
            assert len(objects(url)) == len(files_under(local))
        with pytest.raises(InputError, match="already exists"):
            helpers.to(source, url, "hf")
        with pytest.raises(InputError, match="holds the source"):
            helpers.to(url, store.url, "hf", force=True)
        for name in ("new.pt", "legacy.pt"):
            copy_file(tmp_path / name, locate(store.url) / name)
            helpers.assert_identical(helpers.read_all(f"{store.url}/{name}"), tensors)
        assert not (tmp_path / "s3:").exists()

    run_ranks(case, 1, env=store.variables)


def test_the_trainer_and_the_accelerator_take_urls(store, tmp_path):
    def parts():
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        rows = TensorDataset(torch.randn(8, 2), torch.randn(8, 2))
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), DataLoader(rows, 4)

    def fit(folder, epochs):
        model, optimizer, loader = parts()
        trainer = isotrain.Trainer(model, optimizer, nn.MSELoss(), folder=folder)
        trainer.fit(loader, epochs=epochs)
        return weights(model)

    def case():
        os.chdir(tmp_path)
        fit(f"{store.url}/fit", 3)
        assert_close(fit(f"{store.url}/fit", 4), fit(None, 4), 0)
        assert {name[:25] for name in objects(f"{store.url}/fit")} == {
            f"checkpoints/step-{step:08}" for step in (6, 8)
        }
        project = ProjectConfiguration(store.url, automatic_checkpoint_naming=True, total_limit=1)
        accelerator = Accelerator(project_config=project)
        model, *_ = accelerator.prepare(*parts())
        expected = weights(model)
        for _ in range(2):
            accelerator.save_state()
            accelerator.wait_for_everyone()
        nn.init.zeros_(model.weight)
        accelerator.load_state()
        assert_close(weights(model), expected, 0)
        assert {name[:12] for name in objects(f"{store.url}/checkpoints")} == {"checkpoint_1"}
        assert not (tmp_path / "s3:").exists()

    run_ranks(case, 2, env=store.variables)


def test_a_recipe_runs_in_a_store_and_logs_stay_on_a_disk(store, tmp_path):
    def case():
        os.chdir(tmp_path)
        recipe = test_recipes.project()
        for settings in (["stop_at=3"], []):
            test_recipes.run(recipe, f"folder={store.url}/small", *settings)
        unbroken = test_recipes.run(recipe, "folder=unbroken")
        stored = helpers.read_all(f"{store.url}/small/model")
        helpers.assert_identical(stored, helpers.read_all(unbroken / "model"))
        assert {name.split("/")[0] for name in objects(f"{store.url}/small")} == {
            *("recipe.yaml", "checkpoints", "model")
        }
        assert {file.name for file in tmp_path.glob("runs/small/*")} == {
            "metrics.jsonl",
            "loss.svg",
        }
        with pytest.raises(InputError, match="holds a run with optimizer"):
            test_recipes.run(recipe, f"folder={store.url}/small", "optimizer.lr=1")
        with pytest.raises(InputError, match="Give the logs a folder on a disk"):
            isotrain.Engine(log_dir=store.url)
        assert not list(tmp_path.rglob("s3:"))

    run_ranks(case, 1, env=store.variables)
