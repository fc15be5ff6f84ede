"""What the allow and deny lists name: operators, and modules by pattern."""

from fnmatch import fnmatchcase

from torch import nn

from isotrain.config import Precision
from isotrain.errors import InputError, suggest
from isotrain.precision.casts import operators


class Lists:
    """An entry that names both an operator and some modules applies to both."""

    def __init__(self, precision: Precision) -> None:
        self._allows = dict.fromkeys(precision.allow, True) | dict.fromkeys(precision.deny, False)
        self._names = set(operators().values()) if self._allows else set()
        self.operators = {key: allow for key, allow in self._allows.items() if key in self._names}
        self._unmatched = [entry for entry in self._allows if entry not in self.operators]

    def modules(self, model: nn.Module) -> dict[nn.Module, bool]:
        """The modules that a list names, and whether each is allowed."""
        listed: dict[nn.Module, str] = {}
        for name, module in model.named_modules(remove_duplicate=False) if self._allows else ():
            self._names |= {name, name.rpartition(".")[2]}
            for entry in self._allows:
                if not (fnmatchcase(name, entry) or fnmatchcase(name, f"*.{entry}")):
                    continue
                other = listed.setdefault(module, entry)
                if self._allows[other] != self._allows[entry]:
                    raise InputError(
                        f"The module {name!r} is in both allow and deny, as {other!r} and "
                        f"{entry!r}. Narrow one of the two."
                    )
                if entry in self._unmatched:
                    self._unmatched.remove(entry)
        return {module: self._allows[entry] for module, entry in listed.items()}

    def refuse_unmatched(self) -> None:
        """Call once training starts: until then, another model may yet be prepared."""
        for entry in self._unmatched:
            advice = suggest(entry, sorted(self._names))
            if not advice.startswith("Did"):
                advice = "Give a name from model.named_modules(), or one such as 'softmax'."
            raise InputError(
                f"{'allow' if self._allows[entry] else 'deny'}={entry} in the precision names no "
                f"operator and no module of a prepared model. {advice}"
            )


def inherited(model: nn.Module, listed: dict[nn.Module, bool]) -> dict[nn.Module, bool | None]:
    """Each module's verdict: that of the nearest listed module around it, if there is one."""
    by_name: dict[str, bool | None] = {}
    verdicts: dict[nn.Module, bool | None] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        by_name[name] = listed.get(module, by_name.get(name.rpartition(".")[0]))
        # A module that is used in two places follows the stricter.
        if verdicts.get(module) is not False:
            verdicts[module] = by_name[name]
    return verdicts
