"""The tutorial, followed from top to bottom: its code is the files', and its output is real."""

import difflib
import itertools
import re
import shutil

import pytest

from tests.docs import shell
from tests.docs.pages import ROOT, blocks

NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
FILES = ("plain", "train", "resumable")
SCRIPTS = [(ROOT / f"examples/tutorial/{name}.py").read_text() for name in FILES]


def shown(language):
    return [found.text for found in blocks("tutorial") if found.language == language]


def changes(lines):
    """The changed lines of a diff, but for blank ones and imports of the standard library."""
    return sorted(line for line in lines if re.match(r"[+-](?![+-]|import |$)", line))


def test_the_code_is_that_of_the_files():
    assert {found.language for found in blocks("tutorial")} == {"python", "diff", "console"}
    (loop,) = shown("python")
    assert SCRIPTS[0].endswith(loop)
    for diff, scripts in zip(shown("diff"), itertools.pairwise(SCRIPTS), strict=True):
        real = difflib.unified_diff(*(script.splitlines() for script in scripts))
        assert changes(diff.splitlines()) == changes(real)


def test_each_command_prints_what_is_shown(tmp_path):
    shutil.copytree(ROOT / "examples/tutorial", tmp_path / "examples/tutorial")
    for text in shown("console"):
        command, _, expected = text.removeprefix("$ ").partition("\n")
        output = shell.run(command, tmp_path, code=int("--crash" in command))
        assert re.sub(NUMBER, "", output).split() == re.sub(NUMBER, "", expected).split()
        numbers = [[*map(float, re.findall(NUMBER, each))] for each in (output, expected)]
        assert numbers[0] == pytest.approx(numbers[1], abs=3e-4), command
