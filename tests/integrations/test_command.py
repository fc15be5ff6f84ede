"""`--with transformers`, and what the adapter refuses."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

from isotrain import InputError, IsotrainWarning
from isotrain.integrations.script import command_with
from isotrain.integrations.transformers import checkpoints, parallel
from tests.cases import llama
from tests.docs import shell
from tests.docs.pages import ROOT

ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(24).view(6, 4)]


def test_the_example_is_verified_and_launched_unedited(tmp_path):
    words = ["?", "plus", "is", *map(str, range(20))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="?")
    fast.save_pretrained(tmp_path / "base")
    llama().save_pretrained(tmp_path / "base")
    shutil.copy(ROOT / "examples/trainer_script.py", tmp_path)
    rest = "-n 2 --layout zero=3 --with transformers trainer_script.py --model base"

    assert "equals one process for 3 steps" in shell.run(f"isotrain verify {rest}", tmp_path)
    assert not (tmp_path / "out").exists()
    output = shell.run(f"isotrain launch {rest}", tmp_path)
    assert output.count("per_device_train_batch_size=8 is the global batch") == 1
    assert "zero=3" in output and "IsotrainWarning" not in output
    saved, start = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "base"))
    assert saved.keys() == start.keys()
    assert not any(torch.equal(saved[name], start[name].float()) for name in saved)


def test_the_flag_checks_what_it_is_given():
    with pytest.raises(InputError, match="Did you mean 'transformers'"):
        command_with("transformer", [__file__])
    with pytest.raises(InputError, match="Cannot read the script"):
        command_with("transformers", ["absent.py"])
    with pytest.raises(InputError, match="Trainer class"):
        parallel(dict)


@pytest.fixture
def make(tmp_path):
    made = []

    def make(kind=None, **changes):
        args = TrainingArguments(tmp_path, max_steps=2, save_steps=1, disable_tqdm=True)
        vars(args).update(changes)
        made.append((kind or parallel(Trainer))(llama(), args, train_dataset=ROWS))
        return made[-1]

    yield make
    for trainer in (each for each in made if hasattr(each, "engine")):
        trainer.engine.close()


@pytest.mark.parametrize("name", ["deepspeed", "fsdp", "parallelism_config", "bf16_full_eval"])
def test_a_conflicting_argument_is_refused_by_name(make, name):
    with pytest.raises(InputError, match=f"argument {name} "):
        make(**{name: True})


def test_an_untested_release_warns(make):
    with (
        mock.patch.dict("isotrain.integrations.engines.TESTED", transformers="5.2"),
        pytest.warns(IsotrainWarning, match="tested with transformers 5.2,"),
    ):
        make()


def test_a_save_that_fails_leaves_no_checkpoint(make, tmp_path):
    trainer, commit = make(), checkpoints.commit
    effects = iter([commit, mock.Mock(side_effect=OSError("full"))])
    with (
        mock.patch.object(checkpoints, "commit", lambda *given: next(effects)(*given)),
        pytest.raises(RuntimeError, match="full"),
    ):
        trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert make().train(resume_from_checkpoint=True).global_step == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-2"]
    # It would otherwise go on with a new optimizer.
    with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):
        make(Trainer).train(resume_from_checkpoint=True)
