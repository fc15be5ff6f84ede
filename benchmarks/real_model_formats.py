"""A real model through every lossless format and back, then its perplexity when quantised.

    python benchmarks/real_model_formats.py [MODEL] [--schemes q4f16_1 q3f16_1]

The text is the Python language reference that ships with the interpreter. Quantised weights are
read back from the MLC folder and run by transformers in float32, not by MLC's engine.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from isotrain.formats import open_checkpoint
from isotrain.formats.convert import TARGETS, Options, convert

WINDOWS, TOKENS = 8, 512


def load_bytes(folder: Path) -> dict[str, tuple[object, ...]]:
    """Through the safetensors library, so that isotrain does not judge itself."""
    return {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


@torch.no_grad()
def perplexity(folder: Path) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = "\n".join(topics[name] for name in sorted(topics))[: 20 * WINDOWS * TOKENS]
    tokens = AutoTokenizer.from_pretrained(folder)(text, verbose=False)["input_ids"]
    windows = torch.tensor(tokens[: WINDOWS * TOKENS]).view(WINDOWS, 1, TOKENS)
    return torch.stack([model(row, labels=row).loss for row in windows]).mean().exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--schemes", nargs="*", default=["q4f16_1"])
    options = parser.parse_args()
    source = open_checkpoint(options.model).path.parent
    original = load_bytes(source)
    for target in TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            convert(source, Path(folder, "there"), Options(target))
            convert(Path(folder, "there"), Path(folder, "back"), Options("hf"))
            if load_bytes(Path(folder, "back")) != original:
                raise SystemExit(f"{target} changed the weights.")
            print(f"through {target} and back: {len(original)} tensors, bit for bit")
    print(f"original: perplexity {perplexity(source):.2f}")
    for scheme in options.schemes:
        with tempfile.TemporaryDirectory() as folder:
            report = convert(source, Path(folder, "mlc"), Options("mlc", quantize=scheme))
            convert(Path(folder, "mlc"), Path(folder, "back"), Options("hf"))
            print(
                f"{scheme}: perplexity {perplexity(Path(folder, 'back')):.2f}, "
                f"{report.source_bytes / 1e6:.0f} MB to {report.written_bytes / 1e6:.0f} MB, "
                f"relative error {report.quantization['relative_error']:.3f}"
            )


if __name__ == "__main__":
    main()
