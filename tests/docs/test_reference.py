"""Links lead somewhere, and the whole public surface is in the docs."""

import ast
import dataclasses
import importlib
import inspect
import re
from urllib.parse import urlsplit

import pytest

import isotrain
from isotrain import hooks
from tests.docs.pages import PAGES, ROOT, code, inline, tokens
from tests.docs.test_commands import command_of

PAGE_OF_COMMAND = {
    "launch": "launching",
    "env": "launching",
    "verify": "verify",
    "plan": "planner",
    "train": "recipes",
    "ckpt": "formats",
    "config": "configuration",
}
PUBLIC = ("", ".hooks", ".optim", ".models", ".nn", ".trainer", ".accelerate", ".accelerate.utils")

pytestmark = pytest.mark.quick


def anchors(page):
    """As GitHub makes them."""
    pairs = zip(tokens(page), tokens(page)[1:], strict=False)
    titles = [title.content for token, title in pairs if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    found = inline(page, "link_open", "image")
    addresses = [urlsplit(link.attrs.get("href") or link.attrs["src"]) for link in found]
    return [
        ((PAGES[page].parent / (address.path or PAGES[page].name)).resolve(), address.fragment)
        for address in addresses
        if not address.scheme
    ]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path.stem)


def test_the_readme_lists_every_page():
    assert set(PAGES) - {path.stem for path, _ in links("README")} == {"README"}


def flags(command):
    own = {flag for option in command.params for flag in option.opts if flag.startswith("-")}
    inner = (flags(each) for each in getattr(command, "commands", {}).values())
    return {flag.replace("_", "-") for flag in own}.union(*inner)


def flags_on(page):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", code(page).replace("_", "-")))


@pytest.mark.parametrize("name", command_of([])[0].commands)
def test_every_flag_is_on_its_commands_page(name):
    command, page = command_of([name])[0], PAGE_OF_COMMAND[name]
    assert flags(command) - flags_on(page) == set()
    inner = getattr(command, "commands", ())
    assert [each for each in inner if f"isotrain {name} {each}" not in code(page)] == []


@pytest.mark.parametrize("page", PAGES)
def test_a_flag_that_stands_alone_exists(page):
    spans = [span.content for span in inline(page, "code_inline")]
    named = {span.split()[0].replace("_", "-") for span in spans if re.match(r"--?[a-z]", span)}
    # The zoo's sizes, such as `-small`, are no flags.
    named = {flag for flag in named if flag.startswith("--") or len(flag) == 2}
    of_make_gpu = re.findall(
        r'add_argument\("(--\w+)"', (ROOT / "tests/gpu/__main__.py").read_text()
    )
    assert named - flags(command_of([])[0]) <= set(of_make_gpu)


def missing(names, *pages):
    return set(names) - set(re.findall(r"\w+", "\n".join(map(code, pages or PAGES))))


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self"}


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_is_documented(module):
    assert missing(importlib.import_module(f"isotrain{module}").__all__) == set()


def test_members_arguments_and_keys_are_documented():
    members = [name for name in vars(isotrain.Engine) if not name.startswith("_")]
    keys = [key.name for key in dataclasses.fields(isotrain.Layout)]
    assert missing([*members, *keys, *arguments(isotrain.Engine)], "engine") == set()
    state = [key.name for key in dataclasses.fields(hooks.Run)]
    assert missing([*state, *arguments(isotrain.Trainer)], "trainer") == set()
    assert missing(arguments(isotrain.notebook_launcher), "launching") == set()


def test_the_variables_are_those_that_the_source_reads():
    source = "\n".join(path.read_text() for path in ROOT.glob("src/isotrain/**/*.py"))
    settings = re.findall(r"environment\.(?:setting|seconds|switch)\(\"(\w+)\"", source)
    read = {f"ISOTRAIN_{name.upper()}" for name in settings}
    # These only carry the launcher's word to its ranks.
    private = ("SUPERVISED", "UNUSED", "GRADIENT_CLIPPING", "GRADIENT_ACCUMULATION_STEPS")
    assert missing(read) - {f"ISOTRAIN_{name}" for name in private} == set()
    assert set(re.findall(r"ISOTRAIN_\w+", "\n".join(map(code, PAGES)))) <= read


def callables(page):
    """What a page may call by its bare name."""
    owners = [isotrain, isotrain.Engine, isotrain.Trainer, hooks, isotrain.optim]
    if page == "migration":
        owners += [isotrain.accelerate, isotrain.accelerate.utils, isotrain.accelerate.Accelerator]
    for owner in owners:
        for name in getattr(owner, "__all__", vars(owner)):
            if callable(member := getattr(owner, name)):
                yield name, member


@pytest.mark.parametrize("page", PAGES)
def test_calls_in_running_text_use_real_arguments(page):
    """In a table's first column they are signatures, whose defaults must be the real ones too."""
    text = PAGES[page].read_text()
    for name in dict(callables(page)):
        for cell, listed in re.findall(rf"(?m)(^\| )?`(?:\w+\.)?{name}\(([^`]*)\)`", text):
            known = [inspect.signature(f).parameters for n, f in callables(page) if n == name]
            for keyword, value in re.findall(r"(\w+)=(\([^)]*\)|[^,]*)", listed):
                defaults = [each[keyword].default for each in known if keyword in each]
                assert defaults, f"{name} takes no {keyword}"
                if cell and value and page != "migration":
                    assert ast.literal_eval(value) in defaults, f"{name}({keyword}={value})"


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("src/isotrain/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", PAGES["troubleshooting"].read_text())
    assert quoted
    assert [part for words in quoted for part in words.split(" ... ") if part not in texts] == []


def test_every_example_is_listed():
    assert set(ROOT.glob("examples/*.py")) <= {path for path, _ in links("examples")}
