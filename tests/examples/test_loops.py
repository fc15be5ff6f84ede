"""The examples with a loop of their own print what they would with the Engine lines taken out."""

import contextlib
import io
import os
import re
import runpy
import sys
import warnings
from unittest import mock

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import isotrain
from tests.cases import llama
from tests.docs.pages import ROOT
from tests.harness import PlainPyTorch, run_ranks

NUMBER = r"\d+\.\d+"
RUNS = {
    "custom_loss.py": ["dp=2"],
    "contrastive.py": ["dp=2"],
    "diffusion.py": ["zero=3"],
    "chat_lora.py --model base --epochs 1": ["zero=3", "tp=2"],
}


class NoEngine(PlainPyTorch):
    print = staticmethod(print)
    main_process_first = contextlib.nullcontext

    def __init__(self, view):
        super().__init__()
        assert view == "global"

    def save_model(self, model, folder):
        pass


def output(command, folder, layout=None):
    name, *words = command.split()
    os.chdir(folder)
    os.environ["ISOTRAIN_LAYOUT"], sys.argv[1:] = layout or "", words
    with (
        mock.patch("isotrain.Engine", isotrain.Engine if layout else NoEngine),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        names = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    if layout:
        names["engine"].close()
    return printed.getvalue()


def save_chat_model(folder):
    words = ["?", "<end>", "user", "assistant", "Book", "trip", "book", "city", "Paris", "Madrid"]
    words += [f"w{number}" for number in range(67 - len(words))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>")
    fast.chat_template = "user {{ messages[0].content }} assistant "
    fast.save_pretrained(folder)
    llama(initializer_range=0.3, pad_token_id=1, eos_token_id=1).save_pretrained(folder)


def test_two_ranks_print_what_plain_pytorch_does(tmp_path):
    save_chat_model(tmp_path / "base")
    runs = [(command, layout) for command, layouts in RUNS.items() for layout in layouts]
    (plain,) = run_ranks(lambda: {command: output(command, tmp_path) for command in RUNS}, 1)
    first, second = run_ranks(lambda: [output(line, tmp_path, layout) for line, layout in runs], 2)

    assert not any(second)
    for (command, layout), printed in zip(runs, first, strict=True):
        assert re.sub(NUMBER, "", printed) == re.sub(NUMBER, "", plain[command]), layout
        found, expected = ([*map(float, re.findall(NUMBER, x))] for x in (printed, plain[command]))
        assert found and found == pytest.approx(expected, abs=2e-3), (command, layout)
    # They learn: each ends by printing a recall or an error.
    last = [float(re.findall(NUMBER, printed)[-1]) for printed in first]
    assert last[0] > 0.9 and last[1] > 0.6 and last[2] < 0.4
    assert (tmp_path / "out/adapter_model.safetensors").exists()


def test_the_stream_gives_each_row_once_and_resumes(tmp_path):
    def twice():
        warnings.filterwarnings("ignore", "The loader's data differs by rank")
        # As between hosts.
        os.environ["ISOTRAIN_TRANSPORT"] = "gloo"
        return [output("stream.py", tmp_path, "dp=2") for _ in range(2)]

    (whole, resumed), _ = run_ranks(twice, 2)
    rows = sum(range(10, 26))
    assert f"at step 18, after {rows} rows" in whole
    assert resumed == f"The stream has ended at step 18, after {rows - 15 * 16} rows in this run.\n"
