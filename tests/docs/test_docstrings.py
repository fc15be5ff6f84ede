"""Each public name's docstring gives its arguments and an example, and the examples run."""

import contextlib
import doctest
import importlib
import inspect
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import isotrain
from isotrain.accelerate import Accelerator
from tests.docs.pages import PAGES
from tests.docs.preamble import given
from tests.harness import run_ranks

# `isotrain.accelerate` has Accelerate's names, which Accelerate's reference describes.
PACKAGES = ("", ".hooks", ".optim", ".models", ".nn", ".trainer")
MODULES = [importlib.import_module(f"isotrain{name}") for name in PACKAGES]
EXPORTED = {name: getattr(module, name) for module in MODULES for name in module.__all__}
PUBLIC = {name: value for name, value in EXPORTED.items() if callable(value)} | {
    "Accelerator": Accelerator,
    "Layout.parse": isotrain.Layout.parse,
    "Layout.resolve": isotrain.Layout.resolve,
    "Precision.parse": isotrain.Precision.parse,
    **{
        member.__qualname__: member
        for kind in (isotrain.Engine, isotrain.Trainer)
        for name, member in vars(kind).items()
        if inspect.isfunction(member) and not name.startswith("_")
    },
}


@pytest.mark.quick
@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_an_example_are_given(name):
    value, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    arguments = set() if is_error else set(inspect.signature(value).parameters) - {"self"}
    section = re.search(r"(?s)\n(?:Args|Attributes):(.*?)\n\n|$", text)[1] or ""
    assert set(re.findall(r"(?m)^    \**(\w+): ", section)) == arguments
    assert "\nExamples:\n    >>> " in text


@pytest.mark.quick
def test_the_reference_has_every_name():
    listed = re.findall(r"(?m)^::: (.*)", PAGES["api"].read_text())
    parts = [module for module in MODULES if module.__name__ not in listed]
    names = {name for module in parts for name in module.__all__}
    assert names <= {path.rpartition(".")[2] for path in listed}


class IfShown(doctest.OutputChecker):
    def check_output(self, want, got, flags):
        return not want or super().check_output(want, got, flags)


def run_examples(folder):
    """In one plain process, and each in a folder of its own."""
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
        del os.environ[name]
    reports = []
    for name, value in PUBLIC.items():
        # Its ranks are new interpreters, and the page on launching runs it already.
        if name == "notebook_launcher":
            continue
        (home := folder / name).mkdir()
        is_method = name.startswith("Engine.")
        names = EXPORTED | {"Accelerator": Accelerator, "hooks": isotrain.hooks}
        names |= {"torch": torch, "Path": Path, "tokenizer": mock.Mock()}
        names |= given(engine=is_method, prepared=is_method)
        test = doctest.DocTestParser().get_doctest(inspect.getdoc(value), names, name, None, 0)
        with contextlib.chdir(home):
            doctest.DocTestRunner(IfShown(), verbose=False).run(test, out=reports.append)
            if is_method:
                names["engine"].close()
    return "".join(reports)


def test_the_examples_run(tmp_path):
    (report,) = run_ranks(run_examples, 1, tmp_path)
    assert not report, report
