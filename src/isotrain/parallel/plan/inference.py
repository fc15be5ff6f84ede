"""Give each weight a role: the user's word first, then transformers' plan and the dataflow."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping

import numpy as np
from torch import Tensor, nn

from isotrain.errors import InputError, suggest
from isotrain.parallel.plan.entries import ROLES, ParamPlan, Plan, Units
from isotrain.parallel.plan.families import Family
from isotrain.parallel.plan.layers import kinds_of_block, output_dim
from isotrain.parallel.plan.probe import probe
from isotrain.parallel.plan.structure import stock_families

# transformers' words for roles.
_STYLES = {"colwise": "column", "rowwise": "row", "replicate": "replicated"}


def infer_plan(model: nn.Module, overrides: Mapping[str, str] | None = None) -> Plan:
    """The role that tensor parallelism would give each parameter. The result prints as a table.

    Args:
        model: Any module, also on the meta device. It is left as it was.
        overrides: Roles by name pattern, as for `plan` in `Engine.prepare`.

    Examples:
        >>> "model.norm.weight" in infer_plan(model).replicated
        True
    """
    draft = _PlanDraft(model)
    given = draft.read_overrides({} if overrides is None else overrides)
    hinted = draft.read_transformers_plan()
    findings = probe(model)
    draft.add_vocabulary(findings.embeddings, given)
    draft.add_families([*stock_families(model), *findings.families], given, hinted)
    draft.add_layers(given)
    draft.add_layers(hinted)
    draft.add_unpaired()
    return Plan(
        {
            name: draft.entries.get(name, ParamPlan(tuple(weight.shape)))
            for name, weight in model.named_parameters()
        }
    )


class _PlanDraft:
    """A plan in the making. The first entry that a parameter is given stands."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.names = {id(weight): name for name, weight in model.named_parameters()}
        self.entries: dict[str, ParamPlan] = {}
        # The linear layers and embeddings, and the name of each one's weight.
        self.layers = {
            module: self.names[id(module.weight)]
            for module in model.modules()
            if output_dim(module) is not None or _is_plain_embedding(module)
        }

    def read_overrides(self, overrides: Mapping[str, str]) -> dict[str, str]:
        """Roles by parameter name. Later patterns win."""
        if not isinstance(overrides, Mapping):
            raise InputError(
                f"plan= takes patterns and roles, as in {{'*.up': 'column'}}, not {overrides!r}."
            )
        modules = dict(self.model.named_modules(remove_duplicate=False))
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        given = {}
        for pattern, word in overrides.items():
            role = _STYLES.get(word, word) if isinstance(word, str) else word
            if role not in ROLES:
                raise InputError(
                    f"The plan gives {pattern!r} the role {word!r}. {suggest(str(word), ROLES)}"
                )
            matched: list[Tensor] = [w for name, w in weights.items() if _matches(name, pattern)]
            for name in (name for name in modules if _matches(name, pattern)):
                matched += modules[name].parameters(recurse=role == "replicated")
            names = {self.names[id(weight)] for weight in matched}
            if role != "replicated":
                names &= {name for layer, name in self.layers.items() if _can_be(layer, role)}
            if not names:
                raise self._no_match(pattern, role, [*modules, *weights])
            given.update(dict.fromkeys(names, role))
        for name in (name for name, role in given.items() if role == "replicated"):
            self.entries[name] = ParamPlan(tuple(weights[name].shape))
        return given

    def read_transformers_plan(self) -> dict[str, str]:
        hinted = {}
        for prefix, owner in self.model.named_modules():
            styles = getattr(owner, "tp_plan", None) if hasattr(owner, "config") else None
            if not isinstance(styles, Mapping):
                continue
            for name, module in owner.named_modules():
                found = (style for pattern, style in styles.items() if _matches(name, pattern))
                role = _STYLES.get(next(found, ""))
                if role in ("column", "row") and output_dim(module) is not None:
                    hinted[self.layers[module]] = role
            if not prefix:
                break
        return hinted

    def add_families(
        self, families: list[Family], given: dict[str, str], hinted: dict[str, str]
    ) -> None:
        def agreement(family: Family, roles: dict[str, str]) -> list[bool]:
            return [roles[name] == e.role for name, e in family.entries.items() if name in roles]

        def priority(family: Family) -> tuple[int, ...]:
            return (*(any(agreement(family, roles)) for roles in (given, hinted)), *family.priority)

        overruled: dict[str, ParamPlan] = {}
        for family in sorted(families, key=priority, reverse=True):
            if not all(agreement(family, given)):
                overruled.update(family.entries)
            elif self.entries.keys().isdisjoint(family.entries):
                self.entries.update(family.entries)
        # Half of a family would have to gather what the other half had split.
        for name in overruled.keys() - given.keys():
            self.entries.setdefault(name, ParamPlan(overruled[name].shape))

    def add_layers(self, roles: dict[str, str]) -> None:
        """Layers whose role is known, but whose family the probe did not find."""
        for parent in self.model.modules():
            head = getattr(parent, "head_dim", None)
            for layer in parent.children():
                role = roles.get(self.layers.get(layer, ""))
                if role is not None and _can_be(layer, role):
                    self._split(layer, role, head if isinstance(head, int) else 1)
        if role := roles.get(self.layers.get(self.model, "")):
            self._split(self.model, role)

    def add_vocabulary(self, probed: list[str], given: dict[str, str]) -> None:
        """Split the tables that token ids index, and the layers that score the same words."""
        linears = [layer for layer in self.layers if output_dim(layer) == 0]
        tied = {self.layers[layer] for layer in linears}
        tables = [layer for layer in self.layers if isinstance(layer, nn.Embedding)]
        chosen = [t for t in tables if self.layers[t] in (*probed, *tied)] or tables[:1]
        inner = {part for kind in kinds_of_block(self.model) for b in kind for part in b.modules()}
        for table in chosen:
            if table.num_embeddings > 1 and self.layers[table] not in given:
                self._split(table, "embedding")
        words = {table.num_embeddings for table in chosen}
        for layer in linears:
            is_outside = layer not in inner or layer is linears[-1]
            scores_words = layer.get_parameter("weight").size(0) in words
            if is_outside and scores_words and self.layers[layer] not in given:
                self._split(layer, "head")

    def add_unpaired(self) -> None:
        """Where nothing else is split, layers split their outputs, which are then gathered."""
        scopes = [block for kind in kinds_of_block(self.model) if len(kind) > 1 for block in kind]
        for scope in [*scopes, self.model]:
            if not any(self.names[id(weight)] in self.entries for weight in scope.parameters()):
                for layer in scope.modules():
                    if output_dim(layer) is not None:
                        self._split(layer, "column")

    def _split(self, layer: nn.Module, role: str, unit: int = 1) -> None:
        shape = tuple(layer.get_parameter("weight").shape)
        dim = (output_dim(layer) or 0) ^ (role == "row")
        count, spare = divmod(shape[dim], unit)
        units = (Units.of(count, np.arange(shape[dim]) // unit),) if unit > 1 and not spare else ()
        entry = self.entries.setdefault(self.layers[layer], ParamPlan(shape, role, dim, units))
        bias = self.names.get(id(getattr(layer, "bias", None)))
        if bias is not None and role != "row" and entry.dim == dim:
            self.entries.setdefault(bias, ParamPlan((shape[dim],), role, 0, entry.units))

    def _no_match(self, pattern: str, role: str, names: list[str]) -> InputError:
        model = type(self.model).__name__
        if any(_matches(name, pattern) for name in names):
            kind = "nn.Embedding" if role == "embedding" else "linear layer"
            return InputError(
                f"The plan gives {pattern!r} the role {role!r}, but nothing of that name in "
                f"{model} is a {kind} that can be split. Name such a layer, or use 'replicated'."
            )
        depth = str(pattern).count(".") + 1
        endings = dict.fromkeys(".".join(name.split(".")[-depth:]) for name in names if name)
        return InputError(
            f"The plan's pattern {pattern!r} matches nothing in {model}. "
            + suggest(str(pattern), endings)
        )


def _matches(name: str, pattern: str) -> bool:
    """A pattern may leave out a name's leading parts."""
    return fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")


def _is_plain_embedding(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding) or not any(True for _ in module.parameters(False)):
        return False
    return module.max_norm is None and not module.sparse and not module.scale_grad_by_freq


def _can_be(layer: nn.Module, role: str) -> bool:
    return role != "replicated" and (role == "embedding") == isinstance(layer, nn.Embedding)
