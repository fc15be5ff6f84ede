"""The blocks that are neither commands nor code: files go through their loaders, and what the docs
show as output is compared with the real one.
"""

import json
import re

import pytest
import torch

from isotrain import Engine, Layout, Trainer, hooks
from isotrain.checkpoint.replicas import _in_words, drift_error
from isotrain.planner import hardware
from isotrain.trainer.recipe.checks import checked
from isotrain.trainer.recipe.schema import read_recipe
from tests.docs import shell
from tests.docs.conftest import PREAMBLE
from tests.docs.pages import BLOCKS, ROOT, block
from tests.docs.preamble import given
from tests.docs.test_commands import check, shortened
from tests.formats.helpers import read_all, save_hf, tiny_llama, to
from tests.trainer.test_chat import save_tokenizer, write

CHECKS = {}


def checks(page, words):
    def register(function):
        CHECKS[block(page, words)] = function

    return register


@pytest.mark.parametrize(
    "sample", [found for found in BLOCKS if found.language not in ("python", "sh")], ids=str
)
def test_sample(sample, folder):
    assert sample in CHECKS, "Mark this block as python or sh, or give it a check in this file."
    CHECKS[sample](sample.text, folder)


def assert_shows(text, output):
    """The output has this text, but for numbers and spacing. `...` stands for anything."""

    def outline(words):
        return " ".join(re.sub(r"\d[\d.,]*(e[+-]\d+)?", "0", words).split())

    pattern = ".*".join(re.escape(outline(part)) for part in text.split("..."))
    assert re.search(pattern, outline(output)), output


@checks("configuration", "# isotrain.yaml")
def a_config(text, folder):
    (folder / "isotrain.yaml").write_text(text)
    report = json.loads(shell.run("isotrain config show --json", folder))
    assert report["settings"]["launch"] == {"processes": 8} and not report["without_effect"]


@checks("lightning", "+trainer")
def lines_of_the_example(text, _):
    example = (ROOT / "examples/lightning_module.py").read_text().splitlines()
    assert {line[1:] for line in text.splitlines()} <= set(example)


@checks("recipes", "notes.txt")
def a_recipe(text, folder):
    (folder / "mine.yaml").write_text(text)
    assert "max_steps: 400" in shell.run("isotrain train mine.yaml --check", folder)


@checks("recipes", "chats.jsonl")
def a_chat_recipe(text, folder):
    name = save_tokenizer(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny_llama(vocab_size=258).save_pretrained(name)
    write([{"prompt": "When?", "completion": "At noon."}], folder / "chats.jsonl")
    (folder / "mine.yaml").write_text(text)
    recipe = checked(read_recipe(folder / "mine.yaml", [f"data.cache={folder}"]))
    assert recipe.data.arguments["tokenizer"] == name


@checks("formats", "unstack")
def rules(text, folder):
    (folder / "rules.yaml").write_text(text)
    tensors = {
        "layers.qkv": torch.zeros(2, 512, 6, 128),
        "layers.gate": torch.zeros(2, 3, 4),
        "layers.up": torch.zeros(2, 3, 4),
        "final_norm.weight": torch.zeros(4),
    }
    source = save_hf(folder / "in", tensors)
    found = read_all(to(source, folder / "out", "hf", rules=[str(folder / "rules.yaml")]))
    layer = {"q": (512, 512), "k": (128, 512), "v": (128, 512), "gate_up": (6, 4)}
    shapes = {f"layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    assert {name: value.shape for name, value in found.items()} == {**shapes, "norm.weight": (4,)}


@checks("planner", "base: h100")
def a_hardware_file(text, folder):
    """Also without its base, which the file says is optional."""
    for lines in (text, text.partition("\n")[2]):
        (folder / "mine.yaml").write_text(lines)
        assert hardware.find(str(folder / "mine.yaml")).memory == 79 * 2**30


@checks("planner", "layouts considered")
def a_plan(text, folder):
    """The wording, with a small model. The figures are those of a model too large for a test."""
    opening, table, command = text.strip().split("\n\n")
    header, *rows, _ = table.splitlines()
    for row in rows:
        Layout.parse(row.split()[0]).resolve(512)
    check(command)
    output = shell.run(shortened(block("planner", "isotrain plan ").text.strip()), folder)
    assert_shows(f"{opening.replace('B param', '... param')} {header}", output)
    assert_shows(re.sub(r"--layout \S+", "--layout ...", command), output)


@checks("migration", "+from")
def changed_imports(text, folder):
    """test_commands trains with the new imports. Here both sides must give the same names."""
    old, new = ([line[1:] for line in text.splitlines() if line[0] == sign] for sign in "-+")
    assert [line.replace("isotrain.", "") for line in new] == old
    exec("\n".join(new), {})


@checks("verify", "FAULT")
def a_verdict(text, folder):
    script = (ROOT / "tests/verify/script.py").read_text()
    (folder / "train.py").write_text(f"import warnings; warnings.simplefilter('ignore')\n{script}")
    output = shell.run("isotrain verify -n 2 train.py 'batch mean'", folder, code=1)
    # The script has no seed, so the gradient that is furthest off may be any.
    assert_shows(re.sub(r"gradient of \S+", "gradient of ...", text), output)


@checks("failures", "different calls")
def a_rank_that_leaves(text, folder):
    loop = "for _ in range(2 - engine.process_index): engine.backward(model(**batch).loss)"
    (folder / "train.py").write_text(PREAMBLE.replace("given()", "given(True, True)") + loop)
    output = shell.run("isotrain launch -n 2 train.py", folder, code=1)
    assert_shows(text, output.replace(str(folder), "/src"))


@checks("tensor-parallelism", "embedding.tokens.weight")
def a_printed_plan(text, folder):
    (folder / "snippet.py").write_text(block("tensor-parallelism", "infer_plan").text)
    assert shell.run("python snippet.py", folder).startswith(text.partition("...")[0])


@checks("checkpoints", "drifted:")
def replicas_that_differ(text, folder):
    assert_shows(text, str(drift_error({"model.2.weight": _in_words([[0, 2], [1]])}, 200, "")))


@checks("checkpoints", "manifest.json")
def a_checkpoints_files(text, folder):
    script = PREAMBLE.replace("given()", "given(True, True)") + "engine.save_state('run')"
    (folder / "train.py").write_text(script)
    shell.run("isotrain launch -n 2 --layout zero=3 train.py", folder)
    (step,) = (folder / "run").glob("step-*")
    found = " ".join([f"run/{step.name}/", *sorted(file.name for file in step.iterdir())])
    assert_shows(*(re.sub(r"[0-9a-f]{8}\.", "TOKEN.", each) for each in (text, found)))


@checks("tracking", "timestamp")
def a_line_of_metrics(text, folder):
    script = PREAMBLE + block("tracking", "runs/first").text
    (folder / "train.py").write_text(script)
    shell.run("python train.py", folder)
    assert_shows(text, (folder / "runs/first/metrics.jsonl").read_text())


@checks("trainer", "before_fit")
def the_order_of_events(text, folder):
    fit, evaluation = text.replace("(only in fit)", "").split("evaluation:")
    # One epoch of one step: it is reported at once, and evaluated when the epoch has ended.
    fit = fit.replace("[evaluation]", "", 1).replace("[evaluation]", evaluation)
    expected, seen = re.findall(r"\w+", fit), []
    events = [name for name in vars(hooks.Hook) if not re.search(r"^_|state_dict", name)]
    noting = {
        name: lambda *_, name=name: seen.append(name)
        for name in events
        if callable(getattr(hooks.Hook, name))
    }
    hook, made = type("Noting", (hooks.Hook,), noting)(), given()
    trainer = Trainer(made["model"], made["optimizer"], hooks=[hook], engine=Engine("dp=1"))
    trainer.fit(made["loader"], made["eval_loader"], report_every=1)
    assert seen == expected and set(expected) == set(noting)
