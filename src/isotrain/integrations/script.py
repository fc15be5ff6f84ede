"""Run an unedited script with its Trainers on an Engine: `--with transformers`."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from typing import Any

from isotrain.errors import InputError, suggest
from isotrain.launch.rank import run_main
from isotrain.launch.start import way_to_start

_FRONT_ENDS = ("transformers",)
_TRAINER = "transformers.trainer"


def command_with(front_end: str, command: list[str]) -> list[str]:
    """What to launch in place of `[script, ...]` or `["-m", module, ...]`."""
    if front_end not in _FRONT_ENDS:
        raise InputError(f"--with {front_end} is not supported. {suggest(front_end, _FRONT_ENDS)}")
    for package in ("transformers", "accelerate"):
        if find_spec(package) is None:
            raise InputError(f"--with {front_end} needs a package: pip install {package}")
    way_to_start(command, "fork")
    return ["-m", "isotrain.integrations.script", *command]


def _adapt() -> None:
    import_module("isotrain.integrations.transformers.trainer").make_all_parallel()


class _OnImport:
    """Waits for the script's own import, since it may first set variables such as HF_HOME."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: Any) -> ModuleSpec | None:
        if name not in (_TRAINER, "transformers.training_args"):
            return None
        spec = PathFinder.find_spec(name, path)
        assert spec is not None and spec.loader is not None
        execute = spec.loader.exec_module

        def then_adapt(module: Any) -> None:
            execute(module)
            # The Trainer imports its arguments, and must be whole before it can be adapted.
            if name == _TRAINER or _TRAINER not in sys.modules:
                sys.meta_path.remove(self)
                _adapt()

        spec.loader.exec_module = then_adapt  # type: ignore[method-assign]
        return spec


def main(command: list[str]) -> dict[str, Any]:
    if _TRAINER in sys.modules:
        _adapt()
    else:
        sys.meta_path.insert(0, _OnImport())
    found = run_main(command)
    if _TRAINER not in sys.modules:
        print("isotrain: --with had no effect, as the script has no Trainer.", file=sys.stderr)
    return found


if __name__ == "__main__":
    _globals = main(sys.argv[1:])
