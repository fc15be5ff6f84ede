"""transformers' models, for recipes."""

from typing import Literal, cast

import torch
from torch import nn

from isotrain.errors import InputError
from isotrain.extras import require
from isotrain.trainer.data.text import NameOrFolder

_AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "image_classification": "AutoModelForImageClassification",
}


def pretrained(
    name: NameOrFolder,
    task: Literal["causal_lm", "masked_lm", "image_classification"] = "causal_lm",
    classes: int | None = None,
) -> nn.Module:
    """A model from the Hub or a folder, in float32. `classes` gives a classifier a new head.

    On the meta device only its config is read.
    """
    if classes is not None and task != "image_classification":
        raise InputError("classes belongs to task=image_classification. Leave it out.")
    transformers = require("transformers", "transformers", "A pretrained model")
    transformers.logging.disable_progress_bar()
    auto = getattr(transformers, _AUTO_CLASSES[task])
    head = {"num_labels": classes} if classes else {}
    options = {"dtype": torch.float32, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **head)
        if torch.get_default_device().type == "meta":
            model = auto.from_config(config, **options)
        else:
            model = auto.from_pretrained(
                name,
                config=config,
                use_kernels=False,
                ignore_mismatched_sizes=bool(head),
                **options,
            )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {name!r} for {task}: {error}") from None
    return cast(nn.Module, model)
