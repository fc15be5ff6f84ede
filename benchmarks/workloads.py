"""The models and batches that `steps.py` trains, in float32 with AdamW."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    rows: int
    length: int
    layers: int | None = 6  # None stands for SmolLM2-135M
    steps_a_turn: int = 1
    width: int = 256
    # LoRA's rank. Its rows have from a quarter of `length` tokens to all, and are padded.
    lora: int = 0
    compiled: bool = False

    def model(self):
        import torch
        from transformers import AutoModelForCausalLM, LlamaConfig

        if self.layers is None:
            name = "HuggingFaceTB/SmolLM2-135M"
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            if not self.lora:
                return model
            from peft import LoraConfig, get_peft_model

            return get_peft_model(model, LoraConfig(r=self.lora, task_type="CAUSAL_LM"))
        width = self.width
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 32 * width}
        config = LlamaConfig(**sizes, num_hidden_layers=self.layers, num_attention_heads=4)
        return AutoModelForCausalLM.from_config(config)

    def operations(self, model):
        """Of the matrix products in a step: the linear layers, and attention's causal half."""
        from torch import nn

        weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Linear))
        attention = model.config.num_hidden_layers * model.config.hidden_size * self.length
        return 6 * self.rows * self.length * (weights + attention)


WORKLOADS = {
    "finetune": Workload(4, 128, layers=None),
    "lora": Workload(4, 128, layers=None, lora=16),
    "small": Workload(8, 128, steps_a_turn=2),
    "small-compiled": Workload(8, 128, steps_a_turn=2, compiled=True),
    # So little arithmetic that the host's time is all there is, as beside a fast GPU.
    "tiny": Workload(4, 8, layers=24, steps_a_turn=10, width=16),
    "long": Workload(2, 2048),
    "small-10x-batch": Workload(80, 128),
    "small-10x-depth": Workload(8, 128, layers=60),
}
