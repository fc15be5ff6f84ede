"""Sharding propagation rules: for each operation, the dimensions that it keeps apart."""

from isotrain.batch.rules import layers
from isotrain.batch.rules.signature import Call, Rule, Signature
from isotrain.batch.rules.table import RULES, rule_for

__all__ = ["RULES", "Call", "Rule", "Signature", "layers", "rule_for"]
