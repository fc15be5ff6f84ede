"""Each line of each `sh` block runs in a tiny project, unless NOT_RUN says why it cannot."""

import re
import tomllib

import pytest
import torch
import typer
from safetensors.torch import save_file

from isotrain import Engine, Layout, Precision
from isotrain.cli.main import app
from tests.docs import shell
from tests.docs.conftest import PREAMBLE
from tests.docs.pages import BLOCKS, PAGES, ROOT, block, inline
from tests.formats.helpers import tiny_llama, to

# `check` still reads these.
NOT_RUN = {
    r"make ": "it builds a virtual environment, and then takes minutes",
    r"isotrain launch .*--hosts ": "it needs other hosts",
    r"isotrain (launch|verify) .*examples/(trainer_script|lightning)": "tests/integrations does",
    r"mpirun ": "it needs MPI, and one line other hosts; tests/launch runs both kinds of MPI",
    r"srun ": "it needs a SLURM cluster",
}
# Smaller sizes, for time. `check` reads a launch as it is written.
SHORTENED = {
    r"(isotrain train .*)": r"\1 --max-steps 2",
    r"(isotrain plan .*)": r"\1 -n 16 --batch 16 --seq 8 --top 1",
    r"(isotrain launch) -n 8( --layout tp=2,)": r"\1 -n 4\2",
    r"(.*isotrain launch) -n 8(?!.*dp=)": r"\1 -n 2",
}

ACCELERATE_LOOP = """
set_seed(0)
accelerator = Accelerator()
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    accelerator.backward(model(**batch).loss)
    optimizer.step()
accelerator.save_model(model, "out")
"""
SHELL = [found for found in BLOCKS if found.language == "sh"]


def an_accelerate_project(folder):
    diff = block("migration", "+from").text.splitlines()
    imports = "\n".join(line[1:] for line in diff if not line.startswith("-"))
    (folder / "train.py").write_text(PREAMBLE + imports + ACCELERATE_LOOP)
    saved = folder / ".cache/huggingface/accelerate/default_config.yaml"
    saved.parent.mkdir(parents=True)
    saved.write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_CPU\nnum_processes: 2\n"
    )


def checkpoints(folder):
    engine, model = Engine("dp=1"), tiny_llama()
    engine.prepare(model, torch.optim.AdamW(model.parameters()))
    engine.save_state(folder / "run")
    save_file({"params.dense.kernel": torch.ones(2, 3)}, flax := folder / "flax.safetensors")
    to(flax, folder / "jax_run", "orbax")


def a_model_of_the_zoo(folder):
    """torchrun's ranks are new interpreters, which would each import transformers."""
    script = folder / "train.py"
    script.write_text(script.read_text().replace("given()", "given(zoo=True)"))


FILES_OF_PAGE = {
    "examples": lambda folder: (folder / "examples").symlink_to(ROOT / "examples"),
    "migration": an_accelerate_project,
    "formats": checkpoints,
    "launching": a_model_of_the_zoo,
}


def command_of(words):
    """The command that `isotrain WORDS` names, and the words that are left for it."""
    command = typer.main.get_command(app)
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def check(line):
    """All that can be known of a command without running it."""
    _, (program, *words) = shell.split(line)
    if program == "make":
        targets = re.search(r"(?m)^\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
        assert {word for word in words if not word.startswith(("ARGS=", "TORCH="))} <= set(targets)
    elif program in ("mpirun", "srun"):
        assert words[-2:] in (["python", "train.py"], ["launch", "train.py"])
    else:
        assert program == "isotrain"
        command, words = command_of(words)
        given = command.make_context(command.name, words).params
        Precision.parse(given["precision"] or "fp32")
        fewest, _, most = (given.get("hosts") or "1").partition(":")
        for hosts in range(int(fewest), int(most or fewest) + 1):
            Layout.parse(given.get("layout") or "").fitted(int(given["processes"]) * hosts)


def shortened(line):
    line = line.partition(" #")[0]
    for pattern, smaller in SHORTENED.items():
        line = re.sub(pattern, smaller, line)
    return line


@pytest.mark.parametrize("commands", SHELL, ids=str)
def test_commands(commands, folder):
    if commands.page in FILES_OF_PAGE:
        FILES_OF_PAGE[commands.page](folder)
    for line in filter(None, commands.text.splitlines()):
        is_run = not any(re.match(pattern, line) for pattern in NOT_RUN)
        if not is_run or "isotrain launch -n" in line:
            check(line)
        if not is_run:
            continue
        shell.run(shortened(line), folder)
        # The script ends by saving its model.
        if re.search(r"train\.py|package\.train", line) and " verify " not in line:
            (folder / "out/model.safetensors").unlink()


def test_no_exception_is_out_of_date():
    lines = [line for found in SHELL for line in found.text.splitlines()]
    assert [p for p in NOT_RUN | SHORTENED if not any(re.match(p, line) for line in lines)] == []


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_running_text_name_what_exists(page):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for text in (span.content for span in inline(page, "code_inline")):
        for path in re.findall(r"\b(?:benchmarks|examples|tests)/[\w./-]+", text):
            assert any(ROOT.glob(path.replace("NAME", "*"))), text
        for named in re.findall(r"(?:isotrain|\"\.)\[([\w,]+)\]", text):
            assert set(named.split(",")) <= set(extras), text
        if text.startswith("make "):
            check(text)
        elif text.startswith("isotrain "):
            command, words = command_of(text.split()[1:])
            assert not (hasattr(command, "commands") and words and words[0].isalpha()), text
            own = text.partition(".py")[0]
            flags = {flag for option in command.params for flag in option.opts}
            assert set(re.findall(r"(?<=[ \[])--?\w[\w-]*", own)) <= flags | {"--help"}, text
