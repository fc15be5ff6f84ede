import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from isotrain import InputError, Layout, Precision
from isotrain.cli.main import app
from isotrain.config import Config, Launch, load
from tests.config.test_files import SAMPLES


def config(*arguments, answers=None):
    command = ["config", *map(str, arguments)]
    return CliRunner().invoke(app, command, input=answers, catch_exceptions=False)


def test_questions_are_asked_again_until_the_answer_fits():
    answers = ["2", "four", "4", "node-01", "2", "1", "tp=3", "tp=2", "BF16"]
    result = config(answers="\n".join(answers) + "\n")
    assert "needs a multiple of 3" in result.stderr
    assert load() == Config(
        layout=Layout(tp=2),
        precision=Precision("bf16"),
        launch=Launch(processes=8, hosts=2, host_rank=1, main_address="node-01"),
    )


def test_a_config_is_replaced_only_on_request():
    assert config("default", "--mixed_precision", "bf16").exit_code == 0
    with pytest.raises(InputError, match="--force"):
        config("default")
    assert config(answers="n\n").exit_code == 1
    assert load().precision == Precision("bf16")
    config("default", "--force")
    assert load().precision == Precision()


def test_show_reports_settings_and_keys_without_effect():
    report = json.loads(config("show", SAMPLES / "deepspeed.json", "--json").stdout)
    assert report["settings"]["layout"] == "zero=2,offload=cpu"
    assert "train_batch_size" in report["without_effect"]


def test_translate_takes_accelerates_saved_config(tmp_path, read):
    saved = tmp_path / "huggingface/accelerate/default_config.yaml"
    saved.parent.mkdir(parents=True)
    shutil.copy(SAMPLES / "accelerate_fsdp.yaml", saved)
    result = config("translate")
    assert result.stderr.count("fsdp_auto_wrap_policy") == 1
    assert read(result.stdout) == load(saved)
    config("translate", "-o", "isotrain.toml")
    assert load() == load(saved)
    with pytest.raises(InputError, match="being translated"):
        config("translate", "-o", saved, "--force")


def test_bad_config_exits_2_with_one_line(project):
    (project / "isotrain.yaml").write_text("'[red]': 1")
    command = [sys.executable, "-m", "isotrain", "config", "show"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "line 1: [red]: unknown key" in result.stderr
