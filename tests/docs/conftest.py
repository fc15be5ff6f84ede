"""A user's folder, with a tiny file for each one that the docs name."""

import shutil

import pytest

from tests.cases import gpt2
from tests.docs.pages import block
from tests.formats.helpers import tiny_llama

PREAMBLE = "from tests.docs.preamble import given\nglobals().update(given())\n"


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    home = tmp_path_factory.mktemp("docs")
    (home / "package").mkdir()
    for name in ("train.py", "package/train.py"):
        (home / name).write_text(PREAMBLE + block("README", "engine.prepare").text)
    (home / "notes.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 200)
    (home / "notes.yaml").write_text(block("recipes", "notes.txt").text)
    # A folder with a Hub model's name is read in its place.
    gpt2().save_pretrained(home / "distilbert/distilgpt2")
    for name in ("HuggingFaceTB/SmolLM2-135M", "llama-70b"):
        tiny_llama().save_pretrained(home / name)
    return home


@pytest.fixture
def folder(files, tmp_path):
    return shutil.copytree(files, tmp_path / "home")
