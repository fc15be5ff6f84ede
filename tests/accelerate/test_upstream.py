"""Accelerate's own test scripts, read from the installed package, with their imports renamed."""

import ast
import contextlib
import importlib.util
import os
import re
import sys
import warnings
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch.utils.data import DataLoader

from tests.harness import run_ranks

pytestmark = pytest.mark.cpu("the scripts ask which GPUs there are")
ROOT = Path(importlib.util.find_spec("accelerate").origin).parent / "test_utils"
SCRIPTS = ("test_script", "test_sync", "test_ops", "test_distributed_data_loop")
ONE_PROCESS = "test_noop_sync"
UNSUMMED = "Gradients in sync when they should not be"
# docs/migration.md says why.
DIFFER = {
    "test_distributed_sync": UNSUMMED,
    "test_gradient_accumulation": UNSUMMED,
    "test_gradient_accumulation_with_opt_and_scheduler": UNSUMMED,
    "test_can_join_uneven_inputs": "in place of loss.backward",
    "test_join_raises_warning_for_non_ddp_distributed": "IndexError",
    "test_pickle_accelerator": "pickle",
    "test_stateful_dataloader_save_state": "",
}


def tree_of(file):
    text = (ROOT / file).read_text()
    text = text.replace("from accelerate.test_utils.testing ", "from accelerate.test_utils ")
    text = text.replace("from accelerate.test_utils ", "from their_fixtures ")
    return ast.parse(re.sub(r"from accelerate\b", "from isotrain.accelerate", text))


def checks_in(script):
    """The functions that the script's `main` calls."""
    functions = {node.name: node for node in tree_of(f"scripts/{script}.py").body if is_def(node)}
    calls = [node.func for node in ast.walk(functions["main"]) if isinstance(node, ast.Call)]
    called = {call.id for call in calls if isinstance(call, ast.Name)} - {"create_accelerator"}
    return [name for name in functions if name in called]


def is_def(node):
    return isinstance(node, ast.FunctionDef)


CHECKS = [(script, name) for script in SCRIPTS for name in checks_in(script)]


def run_checks(checks, folder):
    import datasets

    from isotrain import accelerate

    os.chdir(folder)
    warnings.resetwarnings()
    warnings.simplefilter("always")
    # The scripts' data, model and two assertions.
    fixtures = sys.modules["their_fixtures"] = ModuleType("their_fixtures")
    given = {"contextmanager": contextlib.contextmanager, "Optional": list, "torch": torch}
    given |= {"AcceleratorState": accelerate.state.AcceleratorState}
    vars(fixtures).update(given, gather=accelerate.utils.gather)
    body = tree_of("training.py").body
    wanted = ("are_the_same_tensors", "assert_exception")
    body += [node for node in tree_of("testing.py").body if is_def(node) and node.name in wanted]
    exec(compile(ast.Module(body, []), "fixtures", "exec"), vars(fixtures))
    scripts = {script: {"__name__": script} for script in SCRIPTS}
    for script, names in scripts.items():
        exec(compile(tree_of(f"scripts/{script}.py"), script, "exec"), names)

    outcomes = {}
    for script, name in checks:
        accelerate.state.AcceleratorState._reset_state()
        accelerator, names = accelerate.Accelerator(), scripts[script]
        arguments = {
            "accelerator": accelerator,
            "state": accelerate.PartialState(),
            "datasets_Dataset": datasets.Dataset,
            "data_loader": DataLoader(scripts[SCRIPTS[3]]["DummyDataset"](), 4, shuffle=True),
        }
        code = names[name].__code__
        taken = [arguments[key] for key in code.co_varnames[: code.co_argcount] if key in arguments]
        try:
            names[name](*taken)
            if name == "training_check":
                names[name](use_seedable_sampler=True)
            outcomes[name] = None
        except Exception as error:
            outcomes[name] = repr(error)
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each rank's error, or None. The checks that differ come last, since they end half-way."""
    folder = tmp_path_factory.mktemp("upstream")
    alone = [check for check in CHECKS if check[1] == ONE_PROCESS]
    others = sorted((c for c in CHECKS if c not in alone), key=lambda check: check[1] in DIFFER)
    return run_ranks(run_checks, 2, others, folder) + run_ranks(run_checks, 1, alone, folder)


@pytest.mark.parametrize("name", [name for _, name in CHECKS])
def test_check(outcomes, name):
    errors = [found[name] for found in outcomes if name in found]
    if name in DIFFER:
        assert any(error and DIFFER[name] in error for error in errors), errors
    else:
        assert errors and not any(errors), errors
