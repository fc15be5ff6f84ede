"""Small inputs that would take all the time or memory that there is, and what fuzzing found."""

import functools
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from isotrain import InputError, Layout
from isotrain.formats import open_checkpoint
from isotrain.formats.rules.patterns import Pattern, wildcards
from isotrain.trainer.recipe import assembly, checks, schema
from tests.formats.helpers import save_hf, to
from tests.limits import parsers

pytestmark = pytest.mark.quick

RECIPE = "model: gpt2-nano\ndata: digits\noptimizer: SGD\nbatch_size: 4\n"
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i}: &a{i} {{<<: [{','.join([f'*a{i - 1}'] * 9)}]}}\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    "words",
    [
        "plan gpt2-small --batch 1048576",
        "plan gpt2-small --batch 8 -n 65536 --layout tp=65536",
        "plan gpt2-small --batch 65536 -n 8 --layout pp=8,micro=65536",
        "train recipe.yaml --set model.depth=1000000000",
        "train recipe.yaml --set model.config.num_hidden_layers=1e9",
        "train recipe.yaml --set " + "a." * 5000 + "a=1",
        "ckpt convert in out --to hf --rules merges.yaml",
    ],
    ids=lambda words: words[:60],
)
def test_commands_refuse_before_they_import_torch(tmp_path, words):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    (tmp_path / "merges.yaml").write_text(MERGES)
    code = "import sys; sys.modules['torch'] = None; from isotrain.cli.main import main; main()"
    command = [sys.executable, "-c", code, *words.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and "limit" in result.stderr, result.stderr


@pytest.mark.parametrize(
    "rules",
    [
        MERGES,
        "[" * 100_000,
        f"- {{match: '{'*a' * 100}b', to: x}}",
        "- {match: '*', unstack: 0, to: '*.{i}'}",
        "- {match: '{a}', to: '{a}{a}{a}{a}'}\n" * 30,
    ],
    ids=["merges", "nesting", "stars", "unstack", "growing names"],
)
def test_rules_past_a_limit_are_refused(tmp_path, rules):
    (tmp_path / "rules.yaml").write_text(rules)
    source = save_hf(tmp_path / "in", {"w": torch.zeros(2**20, dtype=torch.bool)})
    with pytest.raises(InputError, match="limit"):
        to(source, tmp_path / "out", "hf", rules=[str(tmp_path / "rules.yaml")])


def test_patterns_match_as_regular_expressions_do_but_never_backtrack():
    assert Pattern("*a" * 30 + "b*").match("a" * 200) is None
    rng, matches = random.Random(0), 0
    for _ in range(5000):
        parts = rng.choices(["*", "{x}", "{y}", "a", "b", ".", "*."], k=rng.randrange(6))
        text, name = "".join(parts), "".join(rng.choices("ab.", k=rng.randrange(7)))
        regex = re.sub(r"\{.\}", "([^.]+)", text.replace(".", r"\.").replace("*", "(.*)"))
        regex = r"(?:(.*)\.)?" + regex[6:] if text.startswith("*.") else regex
        expected = None
        if found := re.fullmatch(regex, name):
            pairs = list(zip(wildcards(text), found.groups(""), strict=True))
            expected = dict(pairs) if len(set(pairs)) == len(dict(pairs)) else None
        assert Pattern(text).match(name) == expected, (text, name)
        matches += expected is not None
    assert matches > 500


@pytest.mark.parametrize(
    "data",
    [
        b"})" + b"2\x86" * 60 + b"Ns.",
        b"})" + b"\x85" * 10**6 + b"Ns.",
        pickle.dumps(functools.reduce(lambda inner, _: [inner] * 9, range(12), [])),
    ],
    ids=["a key of shared tuples", "a key of nested tuples", "shared lists"],
)
def test_a_pickle_that_stands_for_too_much_is_refused_before_it_is_built(tmp_path, data):
    (tmp_path / "a.pt").write_bytes(data)
    with pytest.raises(InputError, match=r"not a valid pickle.*limit"):
        open_checkpoint(tmp_path / "a.pt")


def test_layouts_past_a_limit_are_refused():
    for make in (
        lambda: Layout.parse("tp=999999999"),
        lambda: Layout(tp=10**400, tp_mode="3d"),
        lambda: Layout(tp=7).fitted(2**31),
        lambda: Layout.parse("x" * 10**6 + "=1"),
    ):
        with pytest.raises(InputError, match="limit"):
            make()


@pytest.mark.parametrize(
    ("setting", "message"),
    [("model.width=1000000", "its weights take"), ("model.depth=100", "more than 200 modules")],
)
def test_a_recipes_model_that_cannot_be_built_is_refused(tmp_path, monkeypatch, setting, message):
    monkeypatch.setattr(assembly, "_MOST_MODULES", 200)
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    with pytest.raises(InputError, match=message):
        checks.checked(schema.read_recipe(tmp_path / "recipe.yaml", [setting]))


@pytest.mark.parametrize("parser", parsers.EXAMPLES, ids=lambda parser: parser.__name__)
def test_the_fuzzers_examples_are_read_and_its_findings_are_refused(tmp_path, parser):
    for data in parsers.EXAMPLES[parser]():
        parser(data, tmp_path)
    for file in Path(__file__).with_name("found").glob(f"{parser.__name__}-*"):
        parsers.run(parser, file.read_bytes(), tmp_path)
