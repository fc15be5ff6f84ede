import re
import subprocess
import sys
from pathlib import Path

import torch

from tests.cases import llama

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_lm.py"


def test_the_demo_learns_and_saves_a_model_that_transformers_opens(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    words = ["?", "one", "two", "three", "four"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "base")
    llama().save_pretrained(tmp_path / "base")
    (tmp_path / "notes.txt").write_text("one two three four\r\n" * 99, "utf-16")

    command = [sys.executable, "-m", "isotrain", "launch", "-n", "2", SCRIPT, "--model", "base"]
    command += ["--text", "notes.txt", "--seq", "8", "--steps", "30", "--lr", "0.02"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "IsotrainWarning" not in done.stderr, done.stderr
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", done.stdout))
    assert after < before / 4

    ids = torch.tensor([AutoTokenizer.from_pretrained(tmp_path / "out")("one two").input_ids])
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits
    assert words[logits[0, -1].argmax()] == "three"
