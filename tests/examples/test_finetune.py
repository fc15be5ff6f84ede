import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cases import llama

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_lm.py"
WORDS = ["?", "one", "two", "three", "four"]


@pytest.fixture
def finetune(tmp_path):
    """Runs the example on a tiny model, and gives what it prints."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "base")
    llama().save_pretrained(tmp_path / "base")
    (tmp_path / "notes.txt").write_text("one two three four\r\n" * 99, "utf-16")

    def run(*options, steps=30):
        command = [sys.executable, "-m", "isotrain", "launch", *options, SCRIPT, "--model", "base"]
        command += ["--text", "notes.txt", "--seq", "8", "--steps", str(steps), "--lr", "0.02"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 and "IsotrainWarning" not in done.stderr, done.stderr
        return done.stdout

    return run


@pytest.mark.sim
def test_the_demo_has_one_gpus_losses_on_two(finetune):
    def losses(*options):
        return [*map(float, re.findall(r"loss\D+([\d.]+)", finetune(*options, steps=4)))]

    expected = losses("-n", "1")
    assert len(expected) == 6
    for layout in ("dp=2", "zero=3", "pp=2,micro=4"):
        assert losses("-n", "2", "--layout", layout) == pytest.approx(expected, abs=2e-4)


def test_the_demo_learns_and_saves_a_model_that_transformers_opens(finetune, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", finetune("-n", "2")))
    assert after < before / 4

    ids = torch.tensor([AutoTokenizer.from_pretrained(tmp_path / "out")("one two").input_ids])
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits
    assert WORDS[logits[0, -1].argmax()] == "three"
