"""Chat data, LoRA and QLoRA in recipes. Plain PyTorch on one chat at a time is the judge."""

import importlib.util
import io
import json
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import peft
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers as tf
from safetensors.torch import load_file

from isotrain import Engine, InputError, IsotrainError
from isotrain.formats.safetensors_file import SafetensorsFile
from isotrain.trainer.data import Chat, chat
from isotrain.trainer.recipe.assembly import assemble
from isotrain.trainer.recipe.checks import checked
from isotrain.trainer.recipe.job import train
from isotrain.trainer.recipe.pretrained import pretrained
from isotrain.trainer.recipe.schema import read_recipe
from tests.harness import assert_close, run_ranks, weights
from tests.trainer.test_recipes import EXAMPLES, logged

pytestmark = pytest.mark.cpu("the reference and bitsandbytes run on the CPU")
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
RECIPE = """
model: {type: pretrained, name: base, lora: {r: 2, lora_alpha: 64}}
data: {type: chat, files: chats.jsonl, length: 80, cache: cache}
held_out: {type: chat, files: chats.jsonl}
batch_size: 3
shuffle: false
optimizer: {type: SGD, lr: 0.05}
max_steps: 2
report_every: 1
hooks: [{type: Replies, prompts: [Hi], max_tokens: 2}]
"""


def said(*texts, first="user"):
    roles = [first, "assistant" if first == "user" else "user"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


CHATS = [said("a" * n, "bc" * (1 + n % 4), *["d?", "no"] * (n % 3 == 0)) for n in range(1, 10)]


def write(records, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(name)


def save_tokenizer(folder, template=TEMPLATE):
    """A token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=own, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    Path(folder, "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


def documents(path, template=TEMPLATE, **options):
    """Each document's text, with brackets around what is trained on."""
    chats, found = Chat(path, save_tokenizer("base", template), pack=False, **options), []
    for row in chats:
        row, text, inside = chats.collate([row]), "", False
        for token, label in zip(row["input_ids"][0], row["labels"][0], strict=True):
            assert label in (token, -100)
            text += "⟧⟦"[not inside] * (inside != (label != -100)) + chats.tokenizer.decode(token)
            inside = bool(label != -100)
        found.append(text + "⟧")
    return found


ONE = "<s>user:Q</s><s>assistant:⟦A</s>⟧"
TWO = ONE + "<s>user:R</s><s>assistant:⟦B</s>⟧"
LAST = TWO.replace("⟦A</s>⟧", "A</s>")
SYSTEM = "<s>system:S</s>"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": said("Q", "A", "R", "B", "unanswered")}, TWO),
        ({"Messages": json.dumps(said("Q", "A")), "prompt": "other"}, ONE),
        ({"messages": [*said("Q"), said("Q", "A")[1] | {"weight": 0}, *said("R", "B")]}, LAST),
        ({"messages": said([{"type": "text", "text": "Q"}], "A")}, ONE),
        ({"messages": said("Hi", "Q", "A", first="assistant")}, "<s>assistant:Hi</s>" + ONE),
        (
            {
                "conversations": [{"from": "Human", "value": "Q"}, {"from": "gpt", "value": "A"}],
                "system": "S",
            },
            SYSTEM + ONE,
        ),
        ({"prompt": "Q", "completion": "A"}, ONE),
        ({"prompt": "Q", "completion": 42}, ONE.replace("A", "42")),
        ({"prompt": said("Q", "A", "R"), "completion": said("B", first="assistant")}, LAST),
        ({"instruction": "Q", "input": None, "output": "A", "text": "other"}, ONE),
        ({"instruction": "Q", "input": "I\r\nJ", "output": "A"}, ONE.replace("Q", "Q\n\nI\nJ")),
        (
            {"instruction": "R", "output": "B", "history": [["Q", "A"]], "system": "S"},
            SYSTEM + LAST,
        ),
    ],
)
def test_each_form_of_record_is_trained_on_its_replies(record, expected):
    assert documents(write([record])) == [expected]


def test_tables_columns_and_the_other_settings(capsys):
    rows = [{"messages": [*said("Q"), said("Q", "A")[1] | {"weight": 1}]}, {"messages": None}]
    rows.append({"messages": said(" ", "A")})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "chats.parquet")
    assert documents(Path("chats.parquet")) == [ONE]
    assert "Left out 2 of 3 records that lack a prompt or a reply" in capsys.readouterr().err
    Path("faq.csv").write_text("Answer;Question\nA;Q\nAAAA;Q\nA;QQQQQQQQQ\n")
    faq = {"path": Path("faq.csv"), "column": ["question", "answer"]}
    assert documents(**faq, length=21) == [ONE, ONE.replace("A</s>", "AA")]
    assert "2 of 3 chats are cut at length=21, and 1 of those" in capsys.readouterr().err
    assert documents(**faq, train_on="all")[0] == "<s>⟦user:Q</s><s>assistant:A</s>⟧"
    assert documents(**faq, template=None)[0] == "<s>user:\nQ\nassistant:\n⟦A</s>\n⟧"
    Path("open.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    row = Chat(Path("faq.csv"), "base", 8, column=faq["column"], template=Path("open.jinja"))[0]
    assert row["labels"].max() == 257  # An end token closes the reply that the template left open.


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "Q"}, "there is no 'messages'"),
        ({"messages": "Q"}, "not valid JSON"),
        ({"messages": {"role": "user"}}, "not a list of messages"),
        ({"messages": ["Q"]}, "message 1 of 'messages' has no role"),
        ({"messages": [{"role": "asistant", "content": "A"}]}, "Did you mean 'assistant'"),
        ({"messages": [{"role": "user", "text": "Q"}]}, "has no content"),
        ({"messages": said([{"type": "image"}], "A")}, "is not text"),
        ({"messages": [{"role": "gpt", "content": "A", "weight": 0.5}]}, "Give 0 or 1"),
        (
            {"messages": [*said("Q"), {"role": "gpt", "tool_calls": [{"name": "f"}]}]},
            "leaves out the tool_calls of message 2",
        ),
        ({"prompt": "\ud800", "completion": "A"}, "surrogate"),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, "not a list of pairs"),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, message):
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: .*{message}"):
        documents(write([{"messages": said("Q", "A")}, record]))


def test_tools_and_calls_reach_the_template_as_objects():
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [*said("Q"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    path = write([{"messages": messages, "tools": '[{"name": "f"}]'}])
    calls = "{{ m.content }}{{ m.tool_calls[0].function.arguments.x if m.tool_calls }}"
    template = "{{ tools[0].name }}" + TEMPLATE.replace("{{ m.content }}", calls)
    assert documents(path, template) == ["f" + ONE.replace("A", "1")]


def test_templates_that_rewrite_earlier_turns():
    path = write([{"messages": said("Q", "so|A", "R", "so|B")}])
    forgets = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    assert documents(path, forgets) == [ONE.replace("A", "so|A"), LAST.replace("B", "so|B")]
    with pytest.raises(InputError, match="changes earlier text once message 2 is added"):
        documents(path, "{{ messages | length }}" + TEMPLATE)
    with pytest.raises(InputError, match="leaves out the content of message 2"):
        documents(path, TEMPLATE.replace("m.content", "m.content.text"))
    with pytest.raises(InputError, match="line 1: the chat template refuses it: no way"):
        documents(path, "{{ raise_exception('no way') }}")


@pytest.mark.parametrize("family", ["gemma3", "llama3", "qwen2_5"])
def test_replies_are_those_that_trls_templates_mark(family):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    messages = [{"role": "system", "content": "S"}, *said("Q", "A", "R", "B")]
    template = (folder / f"{family}_training.jinja").read_text()
    chats = Chat(write([{"messages": messages}]), save_tokenizer("base", template), pack=False)
    theirs = chats.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    count = len(theirs["input_ids"])
    assert chats[0]["input_ids"][:count].tolist() == theirs["input_ids"]
    assert (chats[0]["labels"][:count] != -100).tolist() == [*map(bool, theirs["assistant_masks"])]


@pytest.mark.quick
def test_packing_fills_rows_and_keeps_every_chat():
    lengths = torch.randint(1, 101, (2000,), generator=torch.Generator().manual_seed(0))
    filled = torch.bincount(torch.from_numpy(chat._packed(lengths.numpy(), 128)), lengths)
    assert filled.max() <= 128 and filled.sum() == lengths.sum() and filled.mean() > 0.98 * 128


@pytest.fixture
def recipe():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = tf.LlamaConfig(vocab_size=258, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = tf.LlamaForCausalLM(config)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(save_tokenizer("base"))
    write({"messages": messages} for messages in CHATS)
    Path("chat.yaml").write_text(RECIPE)
    path = Path("chat.yaml").absolute()
    return lambda *settings: checked(read_recipe(path, settings))


def chat_by_chat(recipe):
    """The recipe's losses and weights, from `from_pretrained`, with each chat run alone."""
    parts = assemble(recipe, by_shard=True)
    model = parts.model
    if parts.weights:
        started = {name: t for name, t in model.state_dict().items() if not t.is_meta}
        model = pretrained(**recipe.model.arguments)
        for name, tensor in started.items():  # As peft starts them, but for the draw.
            assert_close(tensor.std(), model.state_dict()[name].std(), 0.02)
        model.load_state_dict(started, strict=False)
    # In eval mode, bitsandbytes rounds to bf16 on processors that have AVX512-BF16.
    model.train()
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for batch, _ in zip(parts.loader, range(2), strict=False):
        tokens, labels = batch["input_ids"].flatten(), batch["labels"].flatten()
        positions = batch.get("position_ids", torch.ones_like(batch["labels"]).cumsum(1) - 1)
        starts = (positions.flatten() == 0).nonzero().flatten()[1:]
        logits = [model(input_ids=part[None]).logits[0] for part in tokens.tensor_split(starts)]
        losses.append(F.cross_entropy(torch.cat(logits)[:-1], labels[1:]))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(recipe.folder / "expected")
    return [loss.item() for loss in losses]


def run_all(recipes):
    """Each run's output, and the bytes of weights that this rank read itself."""
    read, results = SafetensorsFile.read, []

    def spy(*arguments):
        sizes.append((tensor := read(*arguments)).nbytes)
        return tensor

    SafetensorsFile.read = spy
    for recipe in recipes:
        sizes = []
        with redirect_stdout(io.StringIO()) as output:
            train(recipe)
        results.append((output.getvalue(), sum(sizes)))
    return results


def assert_trained_as(recipe, expected, losses):
    assert_close(logged(recipe.folder, "train/loss")[-2:], losses, 1e-5)
    (file,) = (expected.folder / "expected").glob("*.safetensors")
    assert_close(load_file(recipe.folder / "model" / file.name), load_file(file), 1e-5)


def test_packed_lora_equals_one_chat_at_a_time_in_every_layout(recipe):
    layouts = ["dp=2", "dp=2,zero=3", "tp=2", "pp=2,micro=2", "cp=2"]
    runs = [recipe(f"layout={each}", f"folder=run{n}") for n, each in enumerate(layouts)]
    full = recipe("layout=dp=2,zero=3", "model.lora=false", "data.pack=false", "folder=full")
    *results, _ = run_ranks(run_all, 2, [*runs, full])[0]
    train(alone := recipe("folder=alone"))
    losses = chat_by_chat(alone)
    assert len(assemble(alone).dataset) < len(CHATS)
    for run in (alone, *runs):
        assert_trained_as(run, alone, losses)
        assert_close(logged(run.folder, "eval/loss"), logged(alone.folder, "eval/loss"), 1e-5)
    assert_trained_as(full, full, chat_by_chat(full))
    assert tf.GenerationConfig.from_pretrained("full/model").repetition_penalty == 1.5

    replies = {
        (*re.findall(r"(?s)Replies at step \d:\n  > Hi\n.*?\n", text),) for text, _ in results
    }
    assert [len(each) for each in replies] == [2]
    assert results[1][1] < 0.55 * results[0][1]
    opened = peft.AutoPeftModelForCausalLM.from_pretrained("run1/model")
    assert opened.peft_config["default"].lora_alpha == 64
    assert tf.AutoTokenizer.from_pretrained("run1/model").chat_template == TEMPLATE


def test_qlora_equals_plain_pytorch_and_resumes_in_another_layout(recipe):
    def quantized(*settings):
        return recipe("model.quantize=nf4", "hooks=", "held_out=", *settings)

    runs = [
        quantized("processes=2", "folder=plain"),
        quantized("layout=dp=2,zero=3", "folder=zero"),
    ]
    halves = [
        quantized("layout=dp=2,zero=3", "folder=resumed", "stop_at=1"),
        quantized("processes=2", "folder=resumed"),
    ]
    base = str(Path("base").absolute())

    def case():
        run_all([*runs, *halves])
        with Engine("zero=3") as engine:
            model = engine.prepare(pretrained(base, lora=True, quantize="nf4"))
            packed = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
            assert (packed.dtype, packed.numel()) == (torch.uint8, 64 * 64 // 2)
            frozen = [p for p in model.parameters() if p.dtype == torch.uint8]
            assert sum(p.to_local().numel() for p in frozen) * 2 == sum(p.numel() for p in frozen)
        with pytest.raises(IsotrainError, match="8-bit layers"):
            Engine("zero=3").prepare(sys.modules["bitsandbytes"].nn.Linear8bitLt(4, 4))
        for layout in ("tp=2", "cp=2", "pp=2", "auto"):
            with pytest.raises(
                IsotrainError, match=f"4-bit layer.*{layout}.*without tp, cp and pp"
            ):
                Engine(layout).prepare(pretrained(base, lora=True, quantize="nf4"))

    run_ranks(case, 2)
    losses = chat_by_chat(runs[0])
    for run in (*runs, halves[1]):
        assert_trained_as(run, runs[0], losses)


def test_a_checkpoint_restores_all_of_a_4_bit_layer(recipe):
    with Engine() as engine:
        model = engine.prepare(pretrained("base", lora=True, quantize="nf4"))
        engine.save_state("run")
        before = weights(model)
        layer = model.get_base_model().model.layers[0].mlp.up_proj.base_layer
        state = layer.weight.quant_state
        # Its state_dict has the offset as text, so only one of the same length fits.
        others = (state.offset * (1 + n / 64) for n in range(1, 64))
        state.offset = next(
            x for x in others if len(str(x.item())) == len(str(state.offset.item()))
        )
        state.absmax.zero_()
        engine.load_state("run")
        assert_close(weights(model), before, 0)


def test_adapters_that_start_from_the_weights_and_other_whole_loads(recipe):
    for setting in ("model.lora.use_dora=true", "model.lora.modules_to_save=[lm_head]"):
        assert assemble(recipe(setting), by_shard=True).weights is None
    train(run := recipe("model.lora=false", "optimizer={type: Adagrad, lr: 0.01}", "hooks="))
    assert_close(logged(run.folder, "train/loss")[0], chat_by_chat(run)[0], 1e-5)
    train(run := recipe("model.dtype=bfloat16", "folder=half", "hooks="))
    assert_close(logged(run.folder, "train/loss"), chat_by_chat(run), 1e-2)


def test_mistakes_in_a_chat_recipe(recipe):
    for settings, message in [
        (["model.lora.rank=2"], "lora takes no 'rank'"),
        (["model.lora=false", "model.quantize=nf4"], "Give `lora`"),
        (["model=gpt2-nano"], "Chats need a `tokenizer`"),
        (["model=gpt2-nano", "data.tokenizer=base", "model.vocab_size=258"], "`pack: false`"),
        (["data.length=8"], "no reply begins within length=8"),
    ]:
        with pytest.raises(InputError, match=message):
            recipe(*settings)
    sizes = {"vocab_size": 258, "hidden_size": 8, "n_layer": 1, "n_head": 2}
    tf.BloomForCausalLM(tf.BloomConfig(**sizes)).save_pretrained("base")
    with pytest.raises(InputError, match="lets a chat see the one before it"):
        train(recipe())


def test_the_example_trains(recipe):
    settings = ["model.name=base", "data.tokenizer=base", "data.count=20", "data.length=300"]
    settings += ["max_steps=4", "report_every=1", "hooks.0.max_tokens=1", "optimizer.lr=1e-2"]
    train(run := checked(read_recipe(EXAMPLES / "chat.yaml", settings)))
    assert (losses := logged(run.folder, "train/loss"))[-1] < losses[0]
