"""A language model's replies to a few prompts, before and after training."""

from collections.abc import Sequence
from typing import Any

import torch

from isotrain.errors import InputError
from isotrain.hooks.base import Hook, Run, check_count


class Replies(Hook):
    """Prints a transformers model's greedy replies, as `fit` begins and as it ends.

    Args:
        prompts: Each is a user's message.
        tokenizer: It gives the chat template. In a recipe it is the data's.
        max_tokens: The most tokens in a reply.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Replies(["Hello!"], tokenizer)])
    """

    priority = 25  # Before the clocks start.

    def __init__(self, prompts: Sequence[str], tokenizer: Any = None, max_tokens: int = 64) -> None:
        check_count("max_tokens", max_tokens)
        if not getattr(tokenizer, "chat_template", None):
            raise InputError("Replies needs a tokenizer with a chat template, such as chat data's.")
        self.prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        self.tokenizer, self.max_tokens = tokenizer, max_tokens

    def attach(self, run: Run) -> None:
        if not hasattr(run.model, "generate"):
            raise InputError(f"Replies needs `generate`, which {type(run.model).__name__} lacks.")

    def before_fit(self, run: Run) -> None:
        modes = {module: module.training for module in run.model.modules()}
        run.model.eval()
        run.engine.print(f"Replies at step {run.step}:")
        for prompt in self.prompts:
            reply = self._reply(run.model, prompt, run.engine.device)
            run.engine.print(f"  > {prompt}\n    " + reply.replace("\n", "\n    "), flush=True)
        for module, training in modes.items():
            module.training = training

    after_fit = before_fit

    def _reply(self, model: Any, prompt: str, device: torch.device) -> str:
        chat, tokenizer = [{"role": "user", "content": prompt}], self.tokenizer
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(
            input_ids=given["input_ids"].to(device),
            attention_mask=given["attention_mask"].to(device),
            max_new_tokens=self.max_tokens,
            do_sample=False,
        )
        reply = tokens[0, given["input_ids"].shape[1] :].tolist()
        return str(tokenizer.decode(reply, skip_special_tokens=True)).strip()
