"""What `ckpt inspect` reports, as JSON."""

from typing import Any

from isotrain.formats.base import Reader, dtype_name


def summarize(reader: Reader) -> dict[str, Any]:
    entries, contents = reader.listing(), reader.contents
    summary = {
        "path": str(reader.path),
        "format": reader.format,
        "tensor_count": len(entries),
        "bytes": sum(entry.nbytes for entry in entries) if reader.tensors else None,
        **reader.details(),
    }
    if (training := contents.training) is not None:
        summary["step"] = training.step
        summary["models"] = [{"tensors": len(model)} for model in training.models]
        summary["optimizers"] = [
            {
                "parameters": len(optimizer.state),
                "slots": sorted({slot for slots in optimizer.state.values() for slot in slots}),
                "keyed_by": "position" if optimizer.by_position else "name",
            }
            for optimizer in training.optimizers
        ]
    summary["files"] = list(contents.files)
    summary["notes"] = reader.notes
    summary["tensors"] = [
        {
            "name": entry.name,
            "shape": list(entry.info.shape) if entry.info else None,
            "dtype": dtype_name(entry.info.dtype) if entry.info else None,
            "bytes": entry.nbytes if entry.info else None,
            "placement": entry.placement,
        }
        for entry in entries
    ]
    summary["values"] = contents.values
    return summary
