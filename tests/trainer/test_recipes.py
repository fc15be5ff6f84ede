import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from isotrain import InputError
from isotrain.trainer.recipe.assembly import assemble
from isotrain.trainer.recipe.checks import checked
from isotrain.trainer.recipe.job import start, train
from isotrain.trainer.recipe.plot import plot_losses
from isotrain.trainer.recipe.schema import read_recipe
from tests.harness import assert_close, run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples" / "recipes"
RECIPE = """\
model: {type: gpt2-nano, vocab_size: 258, depth: 2}
data: {type: text, files: notes.txt, length: 16}
held_out: 0.1
batch_size: 5
optimizer:
  type: SGD
  lr: 1e-1
schedule: {type: cosine, warmup: 2}
max_steps: 6
report_every: 2
hooks: [Perplexity]
"""


def project(text=RECIPE, name="small.yaml"):
    """A recipe and its data, away from the current folder."""
    Path("project").mkdir(exist_ok=True)
    Path("project/notes.txt").write_text("All work and no play makes Jack a dull boy. " * 20)
    Path("project", name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path("project", name)


def run(path, *settings):
    recipe = checked(read_recipe(path, settings))
    start(recipe)
    return recipe.folder


def logged(folder, name):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record[name] for record in records if name in record]


def test_the_command_trains_on_two_processes_and_one_process_resumes():
    command = [sys.executable, "-m", "isotrain", "train", str(project()), "-n", "2"]
    options = ["--max-steps", "3", "--set", "data.cache=cache", "--set", "optimizer.momentum=0.5"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("step 2/3  loss") == 1
    folder = Path("runs/small")
    names = {"recipe.yaml", "metrics.jsonl", "checkpoints", "loss.svg", "model"}
    assert {path.name for path in folder.iterdir()} == names

    run(folder / "recipe.yaml", "processes=1", "layout=null", "stop_at=null")
    unbroken = run(project(), "optimizer.momentum=0.5", "folder=unbroken")
    assert logged(folder, "train/lr")[-1] == logged(unbroken, "train/lr")[-1]
    assert_close(*(load_file(f / "model/model.safetensors") for f in (folder, unbroken)), 1e-5)
    with pytest.raises(InputError, match="holds a run with optimizer"):
        run(project(), "data.cache=cache")


@pytest.mark.parametrize("name", ["gpt", "moe", "bert", "vit", "mixer", "smollm2"])
def test_each_example_trains_on_two_processes(name):
    settings = ["stop_at=6", "report_every=1", "held_out=0.002", "layout=dp=2"]
    if name in ("vit", "mixer"):
        settings += ["batch_size=1793", "model.width=16", "epochs=6"]
    else:
        settings += ["data.cache=cache", "batch_size=8", "max_steps=6"]
    if name == "smollm2":
        # The real model takes minutes: a small one of its family stands in.
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=258, num_hidden_layers=1, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained("small")
        settings += ["model.name=small", "data.tokenizer=bytes", "optimizer.lr=1e-2"]
    recipe = checked(read_recipe(EXAMPLES / f"{name}.yaml", settings))
    run_ranks(train, 2, recipe)
    losses = logged(recipe.folder, "train/loss")
    assert len(losses) == 6 and losses[-1] < losses[0]


def test_vit_passes_95_percent_on_held_out_digits():
    assert logged(run(EXAMPLES / "vit.yaml"), "eval/accuracy")[-1] > 0.95


@pytest.mark.quick
def test_a_recipe_as_people_type_it_is_the_same_recipe():
    clean = read_recipe(project()).as_data()
    typed = RECIPE.replace("SGD", "sgd").replace("1e-1", "'0.1'").replace(": 5", ': "5"')
    found = read_recipe(project(typed.replace("\n", "\r\n").encode("utf-8-sig"))).as_data()
    assert found == clean | {"optimizer": {"type": "sgd", "lr": 0.1}}
    assert read_recipe(project(json.dumps(clean), "other.json")).as_data() == clean


def test_settings_reach_into_entries_and_lists():
    settings = ["hooks.0=Accuracy", "hooks.0.top_k=3", "data.files=[a.txt, b.txt]", "data.column=1"]
    recipe = read_recipe(project(), [*settings, "schedule=", "layout={tp: 2}"])
    assert recipe.hooks[0].as_data() == {"type": "Accuracy", "top_k": 3}
    assert recipe.data.kwargs["files"] == [Path.cwd() / "a.txt", Path.cwd() / "b.txt"]
    assert (recipe.data.kwargs["column"], recipe.schedule, recipe.layout.tp) == ("1", None, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size", "batchsize", "line 4: batchsize: unknown key. Did you mean 'batch_size'"),
        ("SGD", "AdamWW", "line 6: optimizer.type: .* Did you mean 'AdamW'"),
        ("lr:", "momentun:", "line 7: .* Did you mean 'momentum'"),
        ("1e-1", "fast", "line 7: optimizer.lr: 'fast' is not valid"),
        ("1e-1", "true", "line 7: optimizer.lr: 'true' is not valid"),
        ("1e-1", "NaN", "line 7: optimizer.lr: 'NaN' is not valid"),
        ("1e-1", "-1", "line 5: optimizer: Invalid learning rate"),
        ("depth: 2", "depth: 2.5", "line 1: model.depth"),
        ("depth: 2", "heads: 5", "line 1: model: heads=5"),
        ("258", "100", "vocabulary has 100 tokens"),
        ("length: 16", "length: 40", "context=40"),
        ("length: 16", "objective: masked", "objective: next"),
        ("gpt2-nano", "bert-nano", "objective: masked"),
        ("files: notes.txt, ", "", "line 2: data: text: missing a required argument: 'files'"),
        ("notes.txt", "nots.txt", "line 2: data: There is no file at .*project/nots.txt"),
        ("warmup: 2", "warmup: 20", "line 8: schedule: The warm-up"),
        ("held_out: 0.1", "held_out: 10", "line 3: held_out: give a fraction"),
        ("held_out: 0.1", "", "line 11: hooks: Perplexity works on evaluations"),
        ("Perplexity", "{type: SaveBest, metric: eval/accuracy}", "no hook reports"),
        ("max_steps: 6", "layout: tp=3\nprocesses: 4", "needs a multiple of 3 processes"),
        ("max_steps: 6", "log_with: tensorbord", "line 9: .* Did you mean 'tensorboard'"),
        ("Perplexity", "{type: os.mkdir, args: [runs]}", "neither a subclass of Hook"),
        ("Perplexity", "!!python/object/apply:os.mkdir [runs]", "tag .* is not supported"),
    ],
    ids=range(23),
)
def test_a_mistake_is_found_before_anything_starts(old, new, message):
    with pytest.raises(InputError, match=message):
        run(project(RECIPE.replace(old, new)))
    assert not Path("runs").exists()


def test_a_recipe_names_columns_and_splits():
    path = project(RECIPE.replace("notes.txt", "set, column: [q, 1], split: test"))
    Path("project/set").mkdir()
    for split in ("train", "test"):
        Path(f"project/set/{split}.csv").write_text(f"q,1\n{split * 9},yes")
    tokens = assemble(read_recipe(path, ())).dataset.tokens.tolist()
    assert tokens == [*b"test" * 9, *b"\nyes", 256]


def test_a_held_out_table_may_lack_a_class_reorder_its_columns_and_be_a_link():
    path = project(
        "model: {type: Linear, args: [2, 3]}\nloss: cross_entropy\nbatch_size: 2\n"
        "optimizer: {type: SGD, lr: 1}\n"
        "data: {type: table, files: a.csv}\nheld_out: {type: table, files: b.csv}\n"
    )
    Path("project/a.csv").write_text("x,y,label\n1,2,ant\n3,4,bee\n5,6,cat")
    Path("project/blob").write_text("label,y,x\ncat,8,7")
    Path("project/b.csv").symlink_to("blob")
    (batch,) = assemble(read_recipe(path, ())).eval_loader
    assert [tensor.tolist() for tensor in batch] == [[[7, 8]], [2]]


def test_torchs_names_and_ones_own_code_train_a_table():
    project(
        """
import torch
from isotrain.hooks import Hook
from isotrain.trainer import register

@register("hook", "count")
class Count(Hook):
    def __init__(self, by: int):
        self.by = by

    def report(self, run):
        run.metrics["count"] = run.step * self.by

def activation(slope):
    return torch.nn.LeakyReLU(slope)
""",
        "my_parts.py",
    )
    project("x;y;kind\n" + "0,5;1;a\n-1;0,5;b\n" * 8, "points.csv")
    recipe = """
imports: [my_parts.py]
model:
  type: Sequential
  args:
    - {type: Linear, args: [2, 8]}
    - {type: my_parts.activation, slope: 0.1}
    - {type: torch.nn.Linear, in_features: 8, out_features: 2}
data: {type: table, files: points.csv, label: kind}
held_out: {type: table, files: points.csv, label: kind}
batch_size: 8
loss: {type: cross_entropy, weight: [1, 2]}
optimizer: {type: LARS, lr: 1, trust_coefficient: 0.02}
decay_vectors: no
schedule: {type: StepLR, step_size: 4}
epochs: 5
hooks: [Accuracy, {type: count, by: 3}]
"""
    folder = run(project(recipe))
    assert (logged(folder, "eval/accuracy")[-1], logged(folder, "count")) == (1.0, [30])
    assert read_recipe(folder / "recipe.yaml").as_yaml() == (folder / "recipe.yaml").read_text()
    with pytest.raises(InputError, match="cannot take a batch of the data"):
        run(project(recipe.replace("[2, 8]", "[3, 8]")))


def test_ones_own_stream_and_model_are_checked_without_guesses():
    code = """
import torch

class Stream(torch.utils.data.IterableDataset):
    tokenizer = "one that cannot be saved"

    def __init__(self, rows: int):
        self.rows = rows

    def __iter__(self):
        return iter([(torch.ones(2), 1)] * self.rows)

class Counted(Stream):
    def __len__(self):
        return self.rows

class PositionsFirst(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.tokens = torch.nn.Embedding(16, 258), torch.nn.Embedding(258, 258)

    def forward(self, input_ids):
        return self.tokens(input_ids) + self.positions.weight
"""
    project(code, "my_streams.py")
    common = ["loss=cross_entropy", "hooks=", "held_out=", "schedule=", "max_steps="]
    checked(read_recipe(project(), [*common, "model=my_streams.PositionsFirst"]))
    common += ["model={type: Linear, args: [2, 2]}", "shuffle=false", "report_every=1"]
    checked(read_recipe(project(), [*common, "data={type: my_streams.Counted, rows: 1}"]))
    with pytest.raises(InputError, match="the data set is empty"):
        run(project(), *common, "data={type: my_streams.Stream, rows: 0}")
    folder = run(project(), *common, "data={type: my_streams.Stream, rows: 10}", "stop_at=5")
    assert len(logged(folder, "train/loss")) == 2


def test_an_image_folder_trains_and_its_classes_are_counted():
    for shade, name in enumerate(("dark", "grey", "light")):
        Path("images", name).mkdir(parents=True)
        Image.fromarray(np.full((9, 9), 120 * shade, np.uint8)).save(f"images/{name}/1.jpg")
    data = "data={type: image_folder, folder: images, size: 8, channels: 1}"
    settings = [data, "model=widenet-nano", "held_out=", "hooks=", "optimizer.lr=0.01"]
    losses = logged(run(project(), *settings), "train/loss")
    assert losses[-1] < losses[0]
    with pytest.raises(InputError, match="2 outputs, for 3 classes"):
        run(project(), *settings, "model.classes=2")


def test_no_argument_is_passed_over():
    settings = [
        "loss={type: cross_entropy, args: [[1, 3]]}",
        "schedule={type: OneCycleLR, max_lr: 1, epochs: 2, steps_per_epoch: 10}",
        "model.type=moe-nano",
        "decay_vectors=false",
    ]
    parts = assemble(read_recipe(project(), settings))
    logits, targets = torch.eye(2)[[0, 0]], torch.arange(2)
    weighted = torch.nn.functional.cross_entropy(logits, targets, torch.tensor([1.0, 3.0]))
    assert parts.loss(logits, targets) == weighted
    assert parts.scheduler.total_steps == 20
    decayed = set(parts.optimizer.param_groups[0]["params"])
    assert not [
        name for name, p in parts.model.named_parameters() if p in decayed and "bias" in name
    ]


def test_a_run_never_overwrites_ones_own_recipe():
    with pytest.raises(InputError, match="would overwrite"):
        run(project(name="recipe.yaml"), "folder=project")
    assert Path("project/recipe.yaml").read_text() == RECIPE


def test_the_plot_shows_the_resumed_run_and_keeps_a_name_as_text():
    points = [(1, 4.0), (2, 9.0), (3, 9.0), (2, 2.0), (3, "NaN"), (4, 0.0)]
    lines = [json.dumps({"step": step, "train/loss": loss}) for step, loss in points]
    Path("log").write_text("\n".join([*lines[:3], '{"step": 4, "tr', *lines[3:]]))
    plot_losses(Path("log"), Path("loss.svg"), "<b> & co")
    svg = ElementTree.parse("loss.svg")
    assert svg.find("{*}text").text == "Loss of <b> & co"
    drawn = torch.tensor(
        [[float(dot.get(k)) for k in ("cx", "cy")] for dot in svg.findall("{*}circle")]
    )
    scaled = (drawn.flip(0) - drawn[-1]) / (drawn[0] - drawn[-1])
    assert_close(scaled, torch.tensor([[0, 0], [1 / 3, 0.5], [1, 1]]), 1e-3)
