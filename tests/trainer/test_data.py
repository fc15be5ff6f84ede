import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from isotrain import InputError
from isotrain.trainer.data import ImageFolder, Table, Text, corpus, python_docs
from tests.formats.test_damage import LFS_POINTER

DOCUMENTS = ['Caf\xe9, "au lait"; \u20ac2', "two\nlines", "NA", "007"]
TOKENS = [token for text in DOCUMENTS for token in (*text.encode(), 256)]
JSONL = "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in DOCUMENTS)


def as_csv(header=("id", "text"), **dialect):
    out = io.StringIO()
    rows = [(number, text)[-len(header) :] for number, text in enumerate(DOCUMENTS)]
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def as_arrow(writer):
    table, out = pyarrow.table({"text": [None, *DOCUMENTS]}), io.BytesIO()
    with writer(out, table.schema) as file:
        file.write_table(table, 2)
    return out.getvalue()


def documents(files, **options):
    tokens = Text(files, 2, **options).tokens.tolist()
    return bytes(token % 256 for token in tokens).decode().split("\0")[:-1]


def write(name, content, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return Path(name)


SAVED = {
    "clean.jsonl": JSONL.encode(),
    "windows.jsonl": ("\n" + JSONL).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "packed.jsonl.bz2": bz2.compress(JSONL.encode()),
    "packed.jl.XZ": lzma.compress(JSONL.encode()),
    "packed.json.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "part.jsonlines.00": JSONL.encode("utf-32"),
    "array.json": json.dumps([{"text": t} for t in [*DOCUMENTS, None]], indent=2).encode(),
    "stream.arrow": as_arrow(pyarrow.ipc.new_stream),
    "file.feather": as_arrow(pyarrow.ipc.new_file),
    "pandas.parquet.gzip": as_arrow(pyarrow.parquet.ParquetWriter),
    "clean.csv": as_csv().encode(),
    "excel.CSV": (as_csv(delimiter=";") + ";\n\n").replace("\n", "\r\n").encode("cp1252"),
    "titled.csv": ("sep=;\nMy notes\n\n" + as_csv(("Id", " Text "), delimiter=";")).encode(),
    "one-column.csv": as_csv(("text",), delimiter=";").encode("utf-8-sig"),
    "unicode.tsv": as_csv(delimiter="\t").encode("utf-16"),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(name):
    assert Text(write(name, SAVED[name]), 4).tokens.tolist() == TOKENS


def test_parquet_folders_and_patterns_give_the_same_tokens():
    pyarrow.parquet.write_table(pyarrow.table({"body": DOCUMENTS}), "a.parquet", row_group_size=3)
    assert Text(Path("a.parquet"), 4, column="body").tokens.tolist() == TOKENS
    for number, text in enumerate(DOCUMENTS):
        write(f"notes/{number}.txt", f"\n{text}\n\n".replace("\n", "\r\n"), "utf-8-sig")
    write("notes/._0.txt", b"\0\5\26\7")
    assert Text(Path("notes"), 4).tokens.tolist() == TOKENS
    assert Text(Path("not*/?.txt"), 4).tokens.tolist() == TOKENS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', "line 2: there is no 'text'. Did you mean"),
        ("a.jsonl", '{"text": [1]}\n', "line 1: 'text' is neither text nor messages"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: not valid JSON .it is cut short"),
        ("a.json", '[\n{"text":\n"a"},\n{"txt": "b"}]', "line 4: there is no 'text'"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 1: not valid JSON"),
        ("a.txt", LFS_POINTER, "git-lfs pointer"),
        ("a.parquet", LFS_POINTER, "git-lfs pointer"),
        ("a.arrow", SAVED["stream.arrow"][:-20], "as Arrow"),
        ("a.jsonl.zst", SAVED["packed.json.zst"][:-9], "ended before"),
        ("a.jsonl.xz", JSONL, "not supported"),
        ("a.data", JSONL, "Name it with"),
        ("a.data", as_csv(), "Name it with"),
        ("a.zip", b"PK\3\4\x14\0", "Name it with"),
        ("a.bin", bytes(range(1, 256)), "Name it with"),
        ("a.csv", "id,text\n1,\u043a\u043e\u0448\u043a\u0430".encode("cp1251"), "line 2.*UTF-8"),
        ("a.csv", "id,text\n1,\xe9\n".encode() + b"2,\xe9\n", "line 3: this is not UTF-8"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: 'text' holds half"),
        ("a.jsonl", "[" * 100_000, "line 1: not valid JSON"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: 3 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: not valid CSV"),
        ("a.csv", "id;body\n1;a\n", "line 1: there is no 'text'. Choose from: id, body"),
        ("a.txt", b"fine\n" * 30_000 + b"caf\xe9\n", "line 30001: this is not UTF-8"),
        ("a.txt", b"a\n\0", "line 2: a NUL byte"),
        ("a.txt", "\n\n", "0 tokens, too few"),
        ("a.parquet", "text", "as Parquet"),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], "ended before"),
    ],
    ids=itertools.count(),
)
def test_a_bad_record_is_named_by_file_and_line(name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        Text(write(name, content), 4)
    assert not list(Path("cache").rglob("*.partial"))


def test_records_that_cross_the_readers_blocks_keep_their_text_and_line():
    texts = [f"{n} " * (n % 7 * 3000) + "end" for n in range(40)]
    assert documents(write("a.json", json.dumps([{"text": t} for t in texts]))) == texts
    lines = "".join(json.dumps({"text": t}) + "\n" for t in texts)
    with pytest.raises(InputError, match="line 41: there is no"):
        documents(write("a.jsonl", lines + "{}"))


def test_prose_under_an_unknown_name_is_read_and_announced(capsys):
    assert documents(write("wiki.train.raw", "[1] Some text, and more.")) == [
        "[1] Some text, and more."
    ]
    assert "reading it as plain text" in capsys.readouterr().err


@pytest.mark.parametrize(
    "texts",
    [['"Not a chance, she said.', "At noon.", 'It measures 12"'], ['"Noon," she said.', '"Yes"']],
)
def test_a_tsv_that_quotes_nothing_keeps_its_quotes(texts):
    rows = "".join(f"{text}\t0\n" for text in texts)
    assert documents(write("a.tsv", "text\tlabel\n" + rows)) == texts


CHAT = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "Noon."}]
SHAREGPT = [{"from": "human", "value": "When?"}, {"from": "GPT ", "value": "Noon."}]


@pytest.mark.parametrize(
    ("record", "column", "document"),
    [
        ({"prompt": "When?", "messages": CHAT}, "text", "user: When?\nassistant: Noon."),
        ({"conversations": SHAREGPT}, "text", "user: When?\nassistant: Noon."),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "text", "user: When?\nassistant: Noon."),
        ({"prompt": "When?", "completion": " Noon."}, "text", "When? Noon."),
        (
            {"output": "Noon.", "input": "", "task": "When?"},
            ["task", "input", "output"],
            "When?\nNoon.",
        ),
    ],
)
def test_a_chat_or_an_instruction_is_one_document(record, column, document):
    assert documents(write("a.jsonl", json.dumps(record)), column=column) == [document]


def test_a_chat_takes_the_tokenizers_template():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "When?": 1, "Noon.": 2}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    path = write("a.jsonl", json.dumps({"messages": CHAT}))
    for order, tokens in (("", [1, 2, 0]), ("|reverse", [2, 1, 0])):
        theirs.chat_template = "{% for m in messages" + order + " %}{{ m.content }} {% endfor %}"
        theirs.save_pretrained("own")
        assert Text(path, 2, "own").tokens.tolist() == tokens


def data_set(*names, card=""):
    """A folder with a card, in which each file's text is its name."""
    for name in names:
        write(f"set/{name}", json.dumps({"text": name}))
    write("set/dataset_infos.json", "{}")
    return write("set/README.md", f"--- \nlicense: mit\n{card}tags: []\n---\n# Card\n").parent


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"),
        ("train/0.json", "dev/train_0.json"),
        ("wiki.train.jsonl", "wiki.valid.jsonl"),
    ],
)
def test_a_folder_gives_one_split_and_never_its_card(train, validation, capsys):
    folder = data_set(train, validation, "test.jsonl")
    assert documents(folder) == [train]
    assert "but not README.md" in capsys.readouterr().err
    assert documents(folder, split="validation") == [validation]
    assert sorted(documents(folder / "**")) == sorted([train, validation, "test.jsonl"])
    with pytest.raises(InputError, match="no split 'extra'"):
        documents(folder, split="extra")
    with pytest.raises(InputError, match="among the files of a folder"):
        documents(folder / train, split="train")


def test_a_folder_without_splits_is_read_whole_and_a_card_alone_is_no_data():
    with pytest.raises(InputError, match="holds no data file"):
        documents(data_set("train.tar"))
    assert documents(data_set("notes.jsonl", "test 1.jsonl")) == ["notes.jsonl", "test 1.jsonl"]


def test_the_card_says_which_files_are_the_data():
    card = """configs:
- config_name: all
  data_files: "*/*"
- config_name: small
  default: true
  data_files:
  - split: train
    path: small/a*
  - {split: later, path: [small/b.jsonl]}
- config_name: absent
  data_dir: absent
"""
    names = ("small/a.jsonl", "small/b.jsonl", "large/train.jsonl")
    assert documents(data_set(*names, card=card)) == ["small/a.jsonl"]
    assert documents(Path("set"), split="later") == ["small/b.jsonl"]
    with pytest.raises(InputError, match="subsets all, small, and none as the default"):
        documents(data_set(card=card.replace("true", "false")))


def test_text_is_tokenised_once_and_again_when_it_changes():
    first = Text(write("a.txt", "abcdefgh"), 4)
    made = first.path.stat().st_mtime_ns
    assert Text(Path("a.txt"), 2).path.stat().st_mtime_ns == made
    assert bytes(Text(write("a.txt", "ABCDEFGHI"), 4)[1]["input_ids"].tolist()) == b"EFGH"


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr(corpus, "_PIECE", 1 << 10)
    monkeypatch.setattr(corpus, "_BATCH", 1 << 13)
    path = write("one-line.txt", "word " * 400_000)
    tracemalloc.start()
    text = Text(path, 100)
    last = text[len(text) - 1]["input_ids"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(text), last[-1]) == (20_000, 256)
    assert peak < path.stat().st_size / 4
    assert len(pickle.dumps(text)) < 2000


def test_cutting_a_document_into_pieces_changes_no_token(monkeypatch):
    document = bytes(python_docs().tokens[:20_000].tolist()).decode(errors="ignore").strip()
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([document], 600, special_tokens=["<end>"], show_progress=False)
    trained.save("tokenizer.json")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file="tokenizer.json", eos_token="<end>"
    )
    theirs.save_pretrained("own")
    monkeypatch.setattr(corpus, "_PIECE", 500)
    text = Text(write("a.txt", document), tokenizer="own")
    assert text.tokens.tolist() == [*theirs(document)["input_ids"], theirs.eos_token_id]


def test_masking_has_berts_shares_and_depends_on_the_row_alone():
    masked, plain = python_docs(100, objective="masked"), python_docs(100)
    inputs, labels = torch.utils.data.default_collate([masked[i] for i in range(200)]).values()
    tokens, chosen = torch.stack([plain[i]["input_ids"] for i in range(200)]), labels != -100
    assert chosen.sum(1).tolist() == [15] * 200
    assert torch.equal(torch.where(chosen, labels, inputs), tokens)
    assert (inputs[chosen] == 257).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (inputs == tokens)[chosen].float().mean() == pytest.approx(0.1, abs=0.03)
    assert torch.equal(masked[7]["input_ids"], inputs[7])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "x,y,label\n1.5,-2,dog\n3,1.25e1,cat\n"),
        ("a.csv", "\ufeffX;Y;Label;\r\n1,5;-2;dog;\r\n;;;\r\n3;12,500;cat;\r\n"),
        ("a.csv", ",x,y,label\n0, 1.5, -2, dog\n1, 3, 12.5, cat"),
        ("a.csv", "Unnamed: 0,x,y,label\n0,1.5,-2,dog\n1,3,12.5,cat"),
        ("a.json", '[{"xy":[1.5,-2],"label":"dog"},{"xy":[3,12.5],"label":"cat"}]'),
        ("a.jsonl", '{"x":1.5,"y":-2,"label":"dog"}\n{"label":"cat","y":"12.5","x":3}'),
    ],
)
def test_tables_as_people_save_them_give_the_same_rows(name, content):
    table = Table(write(name, content))
    assert [tensor.tolist() for tensor in table.tensors] == [[[1.5, -2], [3, 12.5]], [1, 0]]
    assert table.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;label\n1;0\n1,234;1\n", "line 3: .* decimals or thousands"),
        ("x;label\n1,5;0\n1.234;1\n", "line 3: .* decimal mark is ','"),
        ("x,label\n1,0\n,1\n", "line 3: 'x' is empty"),
        ("x,label\nnan,0\n", "line 2: 'x' is 'nan'"),
        ("x,label\n1,\n", "line 2: 'label' is '', a missing label"),
        ("x,label\n1,cat\n2,NA\n", "line 3: 'label' is 'NA', a missing label"),
    ],
)
def test_a_doubtful_number_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        Table(write("a.csv", content))


def test_booleans_are_numbers_and_a_parquet_index_is_no_feature():
    table = pyarrow.table({"wet": [True, False], "label": [0, 1], "day": [7, 8]})
    table = table.replace_schema_metadata({"pandas": '{"index_columns": ["day"]}'})
    pyarrow.parquet.write_table(table, "a.parquet")
    for path in (Path("a.parquet"), write("a.csv", "wet,label\nTrue,0\nFALSE,1")):
        assert Table(path).tensors[0].tolist() == [[1], [0]]
    assert Table(Path("a.parquet"), features=["day"]).tensors[0].tolist() == [[7], [8]]


def test_a_class_that_looks_missing_is_one_if_listed():
    table = Table(write("a.csv", "x,label\n1,NA\n2,EU"), classes=["EU", "NA"])
    assert table.tensors[1].tolist() == [1, 0]


def test_lists_of_features_have_one_length():
    with pytest.raises(InputError, match="line 2: 1 numbers, unlike"):
        Table(write("a.jsonl", '{"x":[1,2],"label":0}\n{"x":[3],"label":1}'))


def test_labels_that_look_the_same_are_one_class():
    table = Table(write("a.csv", "x,label\n1,caf\xe9\n2,cafe\u0301\n3,caf\xe9\0\n4,tea"))
    assert table.tensors[1].tolist() == [0, 0, 0, 1]


def test_labels_that_differ_in_case_are_two_classes_only_if_listed():
    path = write("a.csv", "x,label\n1,a\n2,A")
    with pytest.raises(InputError, match="'A' and 'a' differ only in case"):
        Table(path)
    assert Table(path, classes=["a", "A"]).tensors[1].tolist() == [0, 1]


def test_plain_text_has_no_column():
    with pytest.raises(InputError, match="has no `column`"):
        Text(write("a.txt", "body\nsome words"), 2, column="body")


def test_a_feature_is_neither_dropped_nor_the_label():
    path = write("a.jsonl", '{"x":1,"label":0}\n{"x":2,"y":3,"label":1}')
    with pytest.raises(InputError, match="line 2: 'y' is not in the first row"):
        Table(path)
    assert Table(path, features=["x"]).tensors[0].tolist() == [[1], [2]]
    with pytest.raises(InputError, match="cannot be among the features"):
        Table(path, features=["x", "Label"])


def test_images_as_cameras_and_editors_save_them_give_the_same_pixels():
    pixels = np.arange(16, dtype=np.uint8).reshape(4, 4) * 17
    image, sideways = Image.fromarray(pixels), Image.Exif()
    sideways[0x0112] = 6
    for folder in ("images/cat/more", "images/dog", "images/.ipynb_checkpoints"):
        write(f"{folder}/Thumbs.db", b"")
    image.save("images/.ipynb_checkpoints/a.png")
    image.convert("RGBA").save("images/cat/more/a.PNG")
    image.rotate(90).save("images/cat/b.png", exif=sideways)
    Image.fromarray(pixels.astype(np.uint16) * 257).save("images/dog/c.png")
    Image.fromarray(np.pad(pixels, ((0, 0), (2, 2)))).save("images/dog/d.bmp")
    Path("images/dog").rename("elsewhere")
    Path("images/dog").symlink_to("../elsewhere")
    folder = ImageFolder(Path("images"), size=4)
    assert (folder.classes, [label for _, label in folder]) == (["cat", "dog"], [0, 0, 1, 1])
    for found, _ in folder:
        torch.testing.assert_close(found, torch.tensor(pixels / 127.5 - 1).float().expand(3, 4, 4))
    write("images/dog/d.bmp", b"not an image")
    with pytest.raises(InputError, match=r"d\.bmp"):
        folder[3]


def test_splits_are_not_taken_for_classes():
    for split in ("train", "val"):
        write(f"images/{split}/cat/a.png", b"")
    with pytest.raises(InputError, match="holds splits, not classes"):
        ImageFolder(Path("images"))
