"""Fuzz one parser with atheris, which is installed apart: `pip install atheris`.

python -m tests.limits.fuzz manifest [SECONDS]

Each new kind of fault is written to tests/limits/found, where the tests run it from then on.
"""

import copy
import json
import random
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

import atheris

FOUND = Path(__file__).with_name("found")
ODD = [None, True, -1, 0, 1, 3, 2**31, 2**63, 10**30, 0.5, "", "w", "\0", "\ud800", [], {}]
ODD += ["qint8", "bits8", "complex32", "float4_e2m1fn_x2", "O", "V0", "BOOL", "os:system"]
TAGS = """$tensor $array $scalar $tuple $size $set $dict $counter $deque $default $range $bytes
    $path $dtype $device $enum $record $float $complex"""


def mutate(data, most, seed):
    """Changed bytes are seldom still JSON, so half the time a value in it changes instead."""
    rng, (text, newline, rest) = random.Random(seed), data.partition(b"\n")
    if rng.random() < 0.5:
        with suppress(ValueError, RecursionError, IndexError):
            places = list(_places(tree := json.loads(text)))
            (parent, key), (other, its) = rng.choice(places), rng.choice(places)
            odd = rng.choice(ODD)
            choices = [odd, odd, other[its], [parent[key]], {rng.choice(TAGS.split()): parent[key]}]
            parent[key] = copy.deepcopy(rng.choice(choices))
            return (json.dumps(tree).encode() + newline + rest)[:most]
    return atheris.Mutate(data, most)


def _places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def main(name, seconds="120"):
    with atheris.instrument_imports(include=["isotrain"]):
        from tests.limits import parsers
    FOUND.mkdir(exist_ok=True)
    parser, seen = getattr(parsers, name), set()

    def keep(data, kind):
        if kind not in seen:
            seen.add(kind)
            (FOUND / f"{name}-{parsers.xxhash.xxh32_hexdigest(data)}").write_bytes(data)
            print("found", kind, flush=True)

    def attempt(data):
        began = time.process_time()
        try:
            parsers.run(parser, data, folder)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            keep(data, (type(error).__name__, last.filename, last.lineno))
        if time.process_time() - began > 2:
            keep(data, "slow")

    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for number, data in enumerate(parsers.EXAMPLES[parser]()):
            Path(corpus, str(number)).write_bytes(data)
        limits = [f"-max_total_time={seconds}", "-timeout=30", "-rss_limit_mb=3000"]
        atheris.Setup(
            [name, corpus, *limits, f"-artifact_prefix={FOUND}/{name}-"],
            attempt,
            custom_mutator=mutate,
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
