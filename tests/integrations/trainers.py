"""Scripts for transformers' Trainer and its subclasses, written without isotrain."""

import os
import random
import re
import runpy
import signal
from pathlib import Path
from unittest import mock

import accelerate
import peft
import sentence_transformers as st
import tokenizers
import torch
import transformers
import trl
from datasets import Dataset
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.harness import DEVICE, weights
from tests.integrations.ranks import Meter

WORDS = ["<pad>", "</s>", "<unk>", *map(str, range(29))]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
SGD = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9})}
USUAL = {
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "save_strategy": "no",
    "gradient_checkpointing": False,
    "max_steps": 2,
}
# Three steps an epoch, the last on one row. The second checkpoint is in the middle of an epoch.
LONG = {"max_steps": 5, "gradient_accumulation_steps": 2, "save_strategy": "steps"}
LONG |= {"save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


def adapt():
    """What `--with transformers` does."""
    from isotrain.integrations.transformers.trainer import make_all_parallel

    make_all_parallel()


def tokenizer():
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", model_max_length=32
    )


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **TOKENS, **changes))


def texts(count, *columns):
    draw = random.Random(count)

    def text():
        return " " + " ".join(draw.choices(WORDS[3:], k=draw.randint(2, 5)))

    return Dataset.from_list([{column: text() for column in columns} for _ in range(count)])


def tokens(count):
    return [{"input_ids": ids} for ids in tokenizer()([*texts(count, "text")["text"]]).input_ids]


def timeless(logs):
    return {k: v for k, v in logs.items() if not re.search("time|second", k)}


def outcome(trainer, block, resume=None):
    meter = Meter(block)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    history = [timeless(logs) for logs in trainer.state.log_history]
    # A resumed run's mean loss covers only its own steps.
    found = {"logs": history[:-1]} | ({} if resume else {"summary": history[-1]})
    split = meter.read(trainer.model, trainer.optimizer)
    return found | {"weights": weights(trainer.model), "split": split}


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1].argmax(-1), prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean()}


def causal_trainer(folder, model, kind=Trainer, data=None, **changes):
    trainer = kind(
        model,
        TrainingArguments(
            folder, **USUAL | changes | {"use_cpu": DEVICE == "cpu" or "plain" in folder}
        ),
        transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        data or tokens(17),
        tokens(7),
        tokenizer(),
        compute_metrics=lambda found: accuracy(found) | {"step": trainer.state.global_step},
        **SGD,
    )
    return trainer


def causal(folder, resume=None, **changes):
    model = llama()
    changes = LONG | {"include_num_input_tokens_seen": "non_padding"} | changes
    trainer = causal_trainer(folder, model, **changes)
    found = outcome(trainer, model.model.layers[0], resume)
    predictions, labels, metrics = trainer.predict(tokens(5))
    trainer.save_model(f"{folder}/final")
    found |= {"predictions": (predictions, labels, timeless(metrics))}
    if "://" not in folder:
        found["saved"] = type(model).from_pretrained(f"{folder}/final").state_dict()
    return found


def causal_resumed(folder):
    return causal(folder, "causal-zero=3/checkpoint-4")


def causal_resumed_from_plain(folder):
    return causal(folder, "causal-plain/checkpoint-2")


def best(folder, resume=None):
    """The first checkpoint is the best."""
    keep = {"load_best_model_at_end": True, "greater_is_better": False, "save_total_limit": 2}
    return causal(folder, resume, **keep, metric_for_best_model="step")


def best_in_store(_):
    return best(os.environ["BUCKET"] + "/run")


def best_resumed_in_store(_):
    return best(os.environ["BUCKET"] + "/run", os.environ["BUCKET"] + "/run/checkpoint-2")


class Terminating(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3 and args.process_index == 1:
            signal.raise_signal(signal.SIGTERM)


def terminated_and_resumed(folder):
    changes = LONG | {"include_num_input_tokens_seen": "non_padding"}
    trainer = causal_trainer(folder, llama(), **changes)
    trainer.add_callback(Terminating())
    try:
        trainer.train()
    except SystemExit as stop:
        assert (stop.code, trainer.state.global_step) == (143, 3)
    else:
        raise AssertionError("It did not stop.")
    # What a killed save leaves in a store.
    Path(folder, "checkpoint-9").mkdir(exist_ok=True)
    found = causal(folder, True)
    return {key: found[key] for key in ("weights", "predictions")}


def lora(folder, resume=None):
    adapters = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base := llama(), adapters)
    trainer = causal_trainer(folder, model, **LONG, gradient_checkpointing=True)
    return outcome(trainer, base.model.layers[0], resume)


def lora_resumed(folder):
    return lora(folder, "lora-zero=3/checkpoint-2")


def bf16(folder):
    model = llama()
    seen = set()
    model.lm_head.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    found = outcome(causal_trainer(folder, model, bf16=True), model.model.layers[0])
    assert seen == {torch.bfloat16}
    return found


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows = tokens(count)

    def __iter__(self):
        return iter(self.rows)


class Distilling(Trainer):
    """With a teacher that nothing prepares, a loss in which rows meet, and its own way to save."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        with torch.no_grad():
            taught = self.teacher(**inputs).logits
        spread = (outputs.logits - taught)[:, 0].std(0).mean()
        return (outputs.loss + spread, outputs) if return_outputs else outputs.loss + spread

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir)
        torch.save(self.model.lm_head.weight.sum().item(), f"{output_dir}/sum.pt")


def subclass(folder):
    model = llama()
    trainer = causal_trainer(folder, model, Distilling, Stream(14), max_steps=5)
    trainer.teacher = llama(1)
    trainer.remove_callback(transformers.PrinterCallback)
    found = {"before": timeless(trainer.evaluate(Stream(7)))}
    found |= outcome(trainer, model.model.layers[0])
    trainer.save_model()
    found["saved"] = (
        torch.load(f"{folder}/sum.pt"),
        type(model).from_pretrained(folder).state_dict(),
    )
    # A second Trainer for the same model.
    return found | {"again": outcome(causal_trainer(folder, model), model.model.layers[0])["logs"]}


def from_model_init(folder):
    arguments = TrainingArguments(folder, **USUAL)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    trainer = Trainer(None, arguments, collator, tokens(9), model_init=lambda: llama(), **SGD)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.train()
    return {"weights": weights(trainer.model)}


def seq2seq(folder):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=len(WORDS), **sizes, dropout_rate=0.0, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)
    rows = [row | {"labels": row["input_ids"][::-1]} for row in tokens(7)]
    generating = {"predict_with_generate": True, "generation_max_length": 4}
    trainer = transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(folder, **USUAL, **generating),
        transformers.DataCollatorForSeq2Seq(tokenizer(), model),
        rows,
        processing_class=tokenizer(),
        optimizers=(torch.optim.SGD(model.parameters(), 0.1, 0.9), None),
    )
    found = outcome(trainer, model.encoder.block[0])
    predictions, labels, metrics = trainer.predict(rows)
    return found | {"predictions": (predictions, labels, timeless(metrics))}


def counting_scored_tokens(script):
    """Adds to the split the tokens that TRL's head scores on this rank."""
    function = trl.kernels.ChunkedLogProbFunction
    forward, counts = function.forward, []

    def counted(context, hidden, *rest):
        counts.append(len(hidden))
        return forward(context, hidden, *rest)

    function.forward = staticmethod(counted)
    try:
        found = script()
    finally:
        function.forward = staticmethod(forward)
    found["split"]["scored"] = sum(counts)
    return found


SHORT = USUAL | {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
SHORT |= {"save_strategy": "steps", "save_steps": 2}


def sft(folder, resume=None, **changes):
    model = llama()
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, **SHORT | changes),
        train_dataset=texts(11, "prompt", "completion"),
        eval_dataset=texts(6, "prompt", "completion"),
        processing_class=tokenizer(),
        **SGD,
    )
    return counting_scored_tokens(lambda: outcome(trainer, model.model.layers[0], resume))


def sft_resumed(folder):
    """Under plain python too, since TRL then counts its tokens from zero again."""
    return sft(folder, "sft-plain/checkpoint-2" if "plain" in folder else "sft-tp=2/checkpoint-2")


def sft_packed(folder):
    return sft(folder, packing=True, max_length=16, gradient_checkpointing=True)


def dpo(folder, resume=None, **changes):
    model = llama()
    trainer = trl.DPOTrainer(
        model,
        llama(1),
        trl.DPOConfig(folder, **SHORT | changes),
        train_dataset=texts(11, "prompt", "chosen", "rejected"),
        eval_dataset=texts(6, "prompt", "chosen", "rejected"),
        processing_class=tokenizer(),
        optimizers=(torch.optim.SGD(model.parameters(), 0.1, 0.9), None),
    )
    return counting_scored_tokens(lambda: outcome(trainer, model.model.layers[0], resume))


def dpo_resumed(folder):
    return dpo(folder, "dpo-plain/checkpoint-2" if "plain" in folder else "dpo-pp=2/checkpoint-2")


def dpo_precomputed(folder):
    return dpo(folder, precompute_ref_log_probs=True, save_strategy="no")


def grpo(folder):
    def reward(completions, **_):
        return [sum(map(ord, text)) % 7 / 7 for text in completions]

    model = llama()
    generating = {
        "num_generations": 2,
        "max_completion_length": 4,
        "gradient_accumulation_steps": 2,
    }
    trainer = trl.GRPOTrainer(
        model,
        reward,
        trl.GRPOConfig(folder, **USUAL, **generating),
        texts(9, "prompt"),
        processing_class=tokenizer(),
        optimizers=(torch.optim.SGD(model.parameters(), 0.1, 0.9), None),
    )
    return outcome(trainer, model.model.layers[0])


def sentences(folder, resume=None, loss=losses.MultipleNegativesRankingLoss):
    torch.manual_seed(0)
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**SIZES, **dropout, max_position_embeddings=32)
    model = transformers.BertModel(config)
    with (state := accelerate.PartialState(cpu=True)).main_process_first():
        if state.is_main_process:
            model.save_pretrained(f"{folder}-start")
            tokenizer().save_pretrained(f"{folder}-start")
    model = st.SentenceTransformer(
        modules=[modules.Transformer(f"{folder}-start"), modules.Pooling(16)]
    )
    model.model_card_data.local_files_only = True
    pairs = texts(6, "anchor", "positive")
    scores = [n / 6 for n in range(6)]
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(folder, **SHORT),
        texts(11, "anchor", "positive"),
        pairs,
        loss(model, gather_across_devices=True),
        evaluation.EmbeddingSimilarityEvaluator([*pairs["anchor"]], [*pairs["positive"]], scores),
        optimizers=(torch.optim.SGD(model.parameters(), 0.01, 0.9), None),
    )
    found = outcome(trainer, model[0].model.encoder.layer[0], resume)
    trainer.save_model(f"{folder}/final")
    opened = st.SentenceTransformer(f"{folder}/final", local_files_only=True)
    return found | {"saved": opened.encode(["1 2", "3"])}


def sentences_cached(folder):
    return sentences(
        folder,
        loss=lambda model, **_: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2),
    )


def dropout(folder, resume=None):
    model = llama(attention_dropout=0.3)
    found = outcome(causal_trainer(folder, model, **LONG), model.model.layers[0], resume)
    return {key: found[key] for key in ("weights", "logs")}


def dropout_resumed(folder):
    return dropout(folder, "dropout-dp=2/checkpoint-2")


def example(folder):
    with (state := accelerate.PartialState(cpu=True)).main_process_first():
        if state.is_main_process:
            llama().save_pretrained(base := f"{folder}/base")
            tokenizer().save_pretrained(base)
    words = ["dpo.py", "--model", f"{folder}/base", "--steps", "2", "--out", folder]
    with mock.patch("sys.argv", words):
        trainer = runpy.run_path(str(Path(__file__).parents[2] / "examples/dpo.py"))["trainer"]
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    return {"saved": saved, "weights": weights(trainer.model), "start": weights(llama())}


def sentences_resumed(folder):
    return sentences(folder, "sentences-zero=3/checkpoint-2")
