"""The data files that paths, patterns and folders stand for. A folder may be a Hub data set."""

import glob
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from isotrain.config.document import Node
from isotrain.config.syntax import parse_yaml
from isotrain.errors import InputError
from isotrain.trainer.data.files import note, suffix

Files = Path | Sequence[Path]

HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX)")
# What the Hub and the `datasets` library keep beside the data.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|rst|txt))?|(config|state|dataset_(infos?|dict))\.json"
    r"|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
# The words by which `datasets` tells a file's split.
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def files_under(folder: Path) -> list[Path]:
    """The files at any depth, sorted, without those that systems hide there."""
    paths = sorted(filter(Path.is_file, folder.rglob("*")))
    return [path for path in paths if not HIDDEN.search(path.relative_to(folder).as_posix())]


def find_files(files: Files, suffixes: Collection[str], split: str | None = None) -> list[Path]:
    entries = [Path(e).expanduser() for e in ([files] if isinstance(files, str | Path) else files)]
    if not entries:
        raise InputError("The list of files is empty.")
    if split and not any(map(Path.is_dir, entries)):
        raise InputError("split chooses among the files of a folder. Name one, or leave it out.")
    found: list[Path] = []
    for path in entries:
        if path.is_dir():
            found += _in_folder(path, suffixes, split)
        elif matches := [path] if path.exists() else _matching(str(path)):
            found += matches
        else:
            raise InputError(f"There is no file at {path}.")
    return found


def _matching(pattern: str) -> list[Path]:
    paths = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207 (it is absolute)
    return sorted(path for path in paths if path.is_file() and not _NOT_DATA.fullmatch(path.name))


def _in_folder(folder: Path, suffixes: Collection[str], split: str | None) -> list[Path]:
    everything = files_under(folder)
    data = [p for p in everything if suffix(p) in suffixes and not _NOT_DATA.fullmatch(p.name)]
    if not data:
        raise InputError(f"{folder} holds no data file that ends in {', '.join(suffixes)}.")
    splits = _splits_on_card(folder, set(data)) or _splits_by_name(folder, data, bool(split))
    split = split or "train"
    if not (chosen := splits.get(split) or splits.get(SPLITS.get(split, ""))):
        raise InputError(f"{folder} has no split {split!r}. Give `split`: {', '.join(splits)}.")
    if others := [str(path.relative_to(folder)) for path in sorted({*everything} - {*chosen})]:
        more = f" and {len(others) - 5} more" * (len(others) > 5)
        note(f"Reading {len(chosen)} file(s) in {folder}, but not {', '.join(others[:5])}{more}.")
    return chosen


def _splits_by_name(folder: Path, data: list[Path], asked: bool) -> dict[str, list[Path]]:
    """Files that name no split are for training, and so are all if none is named for that."""
    words = (re.split(r"[-._ \d/]", path.relative_to(folder).as_posix()) for path in data)
    names = [next(filter(None, map(SPLITS.get, each)), None) for each in words]
    splits: dict[str, list[Path]] = {}
    for path, name in zip(data, names, strict=True):
        splits.setdefault(name or "train", []).append(path)
    return splits if asked or "train" in names else {"train": data}


def _splits_on_card(folder: Path, data: set[Path]) -> dict[str, list[Path]]:
    """The files of the default subset, or of the only one here, if the card lists them."""
    if not (card := folder / "README.md").is_file():
        return {}
    text = card.read_text("utf-8-sig", errors="replace")
    block = re.match(r"--- *\n(?:(?!---).*\n)*?(configs:.*\n(?:(?:[ #].*|- .*|-|)\n)*)", text)
    subsets = {}
    for subset in parse_yaml(block[1], card)["configs"].items() if block else ():
        if isinstance(subset.value, dict) and (splits := _splits_of(subset, folder, data)):
            name = "default" if subset["default"].flag() else subset["config_name"].text()
            subsets[name] = splits
    if len(subsets) > 1 and "default" not in subsets:
        raise InputError(
            f"{card} lists the subsets {', '.join(map(str, subsets))}, and none as the default. "
            "Name the folder or the files of one."
        )
    return subsets.get("default") or next(iter(subsets.values()), {})


def _splits_of(subset: Node, folder: Path, data: set[Path]) -> dict[str, list[Path]]:
    folder /= subset["data_dir"].text() or ""
    if not subset["data_files"].given:
        return _splits_by_name(folder, sorted(p for p in data if p.is_relative_to(folder)), True)
    splits: dict[str, list[Path]] = {}
    for entry in subset["data_files"].items():
        is_split = isinstance(entry.value, dict)
        for pattern in (entry["path"] if is_split else entry).items():
            matches = _matching(str(Path(glob.escape(str(folder)), pattern.text() or "")))
            name = str(entry["split"].text()) if is_split else "train"
            splits.setdefault(name, []).extend(filter(data.__contains__, matches))
    return {name: paths for name, paths in splits.items() if paths}
