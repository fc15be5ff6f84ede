"""Time and peak memory of `isotrain ckpt convert`, against `cp` of the same checkpoint.

    python benchmarks/convert.py [--gigabytes 4] [--rounds 3] [--back] [--cached] [--folder DIR]

Each conversion is a new process, so its time includes importing torch. `cp` runs before every
conversion. Both start with the source out of the page cache, unless --cached is given, and
neither waits for its writes to reach the disk. The figures are medians.
"""

import argparse
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORMATS = ("hf", "isotrain", "orbax", "dcp", "mlc")


def write_source(folder: Path, gigabytes: float) -> None:
    """Llama-7B's shapes in bfloat16. torch stays out, so that children don't inherit its memory."""
    shapes = [(32000, 4096)]
    layer = [(4096, 4096)] * 4 + [(11008, 4096)] * 3 + [(4096,)] * 2
    while 2 * sum(map(math.prod, shapes)) < gigabytes * 1e9:
        shapes.append(layer[(len(shapes) - 1) % len(layer)])
    header, end = {}, 0
    for number, shape in enumerate(shapes):
        span = [end, end := end + 2 * math.prod(shape)]
        header[f"tensor.{number}"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text, noise = json.dumps(header).encode(), random.Random(0).randbytes(2**24)
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, end, len(noise)):
            stream.write(noise[: end - done])
        os.fsync(stream.fileno())


def measure(*command: object) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output.decode())
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def convert(source: Path, destination: Path, target: str) -> tuple[float, float]:
    command = (sys.executable, "-m", "isotrain", "ckpt", "convert")
    return measure(*command, source, destination, "--to", target)


def evict(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(label: str, source: Path, target: str, options: argparse.Namespace) -> None:
    out, runs = source.with_name("out"), []
    for _ in range(options.rounds):
        if not options.cached:
            evict(source)
        copy, _ = measure("cp", "-r", "--reflink=never", source, out)
        shutil.rmtree(out)
        if not options.cached:
            evict(source)
        seconds, megabytes = convert(source, out, target)
        shutil.rmtree(out)
        runs.append((seconds, copy, seconds / copy, megabytes))
    medians = map(statistics.median, zip(*runs, strict=True))
    print(f"{label:18}" + "{:9.1f}{:7.1f}{:7.2f}{:9.0f}".format(*medians), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--back", action="store_true", help="from each format, not to it")
    parser.add_argument("--cached", action="store_true", help="leave the source in memory")
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        source, middle = Path(folder, "source"), Path(folder, "middle")
        write_source(source, options.gigabytes)
        print(f"{'':18}convert s   cp s  ratio  peak MB")
        for name in options.formats:
            if options.back:
                convert(source, middle, name)
                compare(f"{name} to hf", middle, "hf", options)
                shutil.rmtree(middle)
            else:
                compare(f"hf to {name}", source, name, options)


if __name__ == "__main__":
    main()
