import re
import subprocess
import sys
from pathlib import Path

import pytest

from isotrain import InputError, IsotrainWarning, Layout, Precision
from isotrain.config import Config, Launch, Loop, files, load

pytestmark = pytest.mark.quick
SAMPLES = Path(__file__).parent / "samples"
NAMES = sorted(path.name for path in SAMPLES.iterdir())


def sample(name):
    """A sample's text, and the name to save it under."""
    return (SAMPLES / name).read_text("utf-8"), name.replace(".txt", ".py")


@pytest.mark.parametrize("name", ["isotrain.yaml", "isotrain.toml"])
def test_own_file(name):
    assert load(SAMPLES / name) == Config(
        layout=Layout(tp=2, zero=1),
        precision=Precision("fp16", deny=("lm_head", "softmax"), initial_scale=1024),
        exact_random=True,
        timeout=600,
        log_with=("jsonl", "tensorboard"),
        log_dir=Path("runs/café"),
        launch=Launch(processes=8, hosts=2, main_address="node-01", main_port=29501),
    )


VARIANTS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "trailing space": lambda text: text.replace("\n", " \t\n"),
    "no final newline": str.rstrip,
    "blank lines": lambda text: "\n\n" + text.replace("\n", "\n\n"),
    "no-break spaces": lambda text: text.replace("  ", "\xa0\xa0"),
    "comments": lambda text: text.replace("\n", '  # it\'s a "note"\n'),
    "quoted numbers": lambda text: re.sub(r"(?<=[:=] )([\d.]+)(?=,?\n)", r'"\1"', text),
    "upper-case values": lambda text: re.sub(r"(?<=: )(bf16|fp16|true|false)", _upper, text),
}


def _upper(match):
    return match[0].upper()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", NAMES)
def test_ordinary_variants_give_the_clean_settings(read, name, variant):
    text, name = sample(name)
    clean, varied = read(text, name), read(VARIANTS[variant](text), name)
    assert (varied, varied.without_effect) == (clean, clean.without_effect)


@pytest.mark.parametrize("suffix", files.SUFFIXES)
@pytest.mark.parametrize("name", NAMES)
def test_written_files_read_back(read, project, name, suffix):
    config = read(*sample(name))
    files.write(config, project / f"out{suffix}")
    assert load(project / f"out{suffix}") == config


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "{}", "launch:\nlog_with: none"])
def test_empty_file_gives_the_defaults(read, text):
    assert read(text) == Config()


def test_yaml_anchors_and_plain_words(read):
    config = read(
        "launch:\n  <<: {hosts: &n 2, processes: 1}\n  processes: *n\nprecision:\tno\n---"
    )
    assert config == Config(precision=Precision(), launch=Launch(processes=2, hosts=2))


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
MERGES = LAUGHS.replace("[x]", "{x: 1}").replace("[", "{<<: [").replace("]", "]}")
DICTS = "a = 1\n" + "a = dict(x=a, y=a, z=a)\n" * 14 + "parallel = a"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "cpu: true\nlayuot: dp=2", "line 2: layuot: unknown key. Did you mean 'layout'"),
        ("a.yaml", "launch:\n  hosts: 1\n  proceses: 2", "line 3: launch.proceses.*'processes'"),
        ("a.yaml", "layout:\n  tp: 2\n  zer0: 1", "line 3: layout.zer0.*'zero'"),
        ("a.yaml", "mixed_precison: bf16", "line 1.*'mixed_precision'"),
        ("a.toml", "cpu = true\n[launch]\n# host = 1\nhost = 2", "line 4: launch.host.*'hosts'"),
        ("a.json", '{\n"launch": {\n"port": 1}}', "line 3: launch.port.*'main_port'"),
        ("a.yaml", "cpu: true\n\ncpu: false", "line 3: cpu: already given on line 1"),
        ("a.json", '{"cpu": true,\n"cpu": true}', "line 2: cpu: already given on line 1"),
        ("a.toml", "cpu = true\ncpu = true\n", "given twice.*line 2"),
        ("a.yaml", "\nlayout: zero=4", "line 2: layout: zero=4 is not valid"),
        ("a.yaml", "timeout: 1,5", "expected a number above 0, not '1,5'"),
        ("a.yaml", "launch: {processes: 2.5}", "whole number"),
        ("a.yaml", "launch: {main_port: 70000}", "0 to 65535"),
        ("a.yaml", "launch: 4", "expected keys with values"),
        ("a.yaml", "cpu: maybe", "true or false"),
        ("a.yaml", "log_with: tensorbord", "Did you mean 'tensorboard'"),
        ("a.yaml", "launch:\n\thosts: 2", "line 2.*Indent with spaces"),
        ("a.yaml", "cpu: true\n---\ncpu: false", "line 3: a second document"),
        ("a.yaml", "just words", "not a config"),
        ("a.json", '{"cpu": true\n"compile": true}', "not valid JSON"),
        ("a.json", '{"cpu": true,', "not valid JSON"),
        ("a.yaml", "cpu: !!python/object/apply:print [x]", "tag.*not supported"),
        ("a.yaml", "a: &a [*a]", "limits"),
        pytest.param("a.yaml", LAUGHS, "limits", id="aliases"),
        pytest.param("a.json", "[" * 100_000, "levels deep", id="deep"),
        pytest.param("a.yaml", MERGES, "limits", id="merges"),
        pytest.param(
            "a.yaml", f"a: &a {'x' * 150_000}\nb: [{'*a,' * 19_000}]", "limits", id="text"
        ),
        pytest.param("a.yaml", f"a: [{'1,' * 120_000}]", "limits", id="long list"),
        pytest.param("a.toml", "a." * 60_000 + "a = 1", "limits", id="dotted key"),
        pytest.param("a.toml", "x = {" + '"a" . ' * 40 + "a = 1}", "limits", id="quoted dots"),
        pytest.param("a.json", '{"a": ' + '"\\' * 120_000, "not valid", id="open quotes"),
        pytest.param("a.py", DICTS, "limits", id="names"),
        pytest.param("a.yaml", "#" * 300_000, "too large", id="large"),
        ("a.yaml", "PK\3\4\0\0", "not a text file"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(read, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(text, name)


def test_missing_file_is_an_error():
    with pytest.raises(InputError, match=r"absent\.yaml: No such file"):
        load("absent.yaml")


def test_search_order(project, tmp_path, monkeypatch):
    (tmp_path / "isotrain.yaml").write_text("timeout: 9")  # outside the repository
    (project / "src").mkdir()
    monkeypatch.chdir(project / "src")
    assert load() == Config()
    places = ["user/isotrain/config.toml", "project/isotrain.json", "project/src/isotrain.yml"]
    for number, place in enumerate(places, 1):
        files.write(Config(timeout=number), tmp_path / place)
        assert (load().timeout, load().path) == (number, tmp_path / place)
    monkeypatch.setenv("ISOTRAIN_CONFIG", str(tmp_path / "isotrain.yaml"))
    assert (load().timeout, load(tmp_path / places[0]).timeout) == (9, 1)


def test_two_files_in_one_folder_are_refused(project):
    (project / "isotrain.yaml").touch()
    (project / "isotrain.toml").touch()
    with pytest.raises(InputError, match="Keep one"):
        load()


def test_launcher_flags_beat_the_files_loop(monkeypatch):
    monkeypatch.setenv("ISOTRAIN_GRADIENT_ACCUMULATION_STEPS", "8")
    loop = load(SAMPLES / "deepspeed.json").loop
    assert loop == Loop(gradient_accumulation_steps=8, gradient_clipping=0.5)


def test_launcher_flags_beat_the_files_other_keys(read, monkeypatch):
    for name, value in {"TIMEOUT": "5", "COMPILE": "0", "DEVICE": "auto"}.items():
        monkeypatch.setenv(f"ISOTRAIN_{name}", value)
    assert read("timeout: 9\ncompile: true\ncpu: true") == Config(timeout=5)


def test_nothing_is_ignored_silently(capsys):
    with pytest.warns(IsotrainWarning, match=r"backward 4 times.*clip_grad_norm_\(.*0\.5"):
        load(SAMPLES / "deepspeed.json").announce(loop_is_applied=False)
    assert capsys.readouterr().err.count("zero_optimization.reduce_bucket_size") == 1


def test_loading_imports_no_torch():
    code = "import sys, isotrain.config as c; c.load(sys.argv[1]); print('torch' in sys.modules)"
    command = [sys.executable, "-c", code, SAMPLES / "deepspeed.json"]
    assert subprocess.check_output(command, text=True, timeout=60) == "False\n"
