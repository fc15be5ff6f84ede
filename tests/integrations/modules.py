"""Lightning scripts. Under plain Lightning they have the default strategy."""

import itertools
import os
import runpy
import signal
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from isotrain.integrations.lightning import IsotrainStrategy
from tests.harness import DEVICE, weights
from tests.integrations.ranks import Meter


def adapt():
    """Each script passes its strategy."""


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.logs = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.logs.append(metrics | {"step": step})


def trainer_for(folder, strategy=None, **options):
    usual = {"max_epochs": 2, "log_every_n_steps": 1, "logger": Recorder()}
    usual |= {"enable_progress_bar": False, "enable_model_summary": False}
    usual |= {"enable_checkpointing": "callbacks" in options, "default_root_dir": folder}
    usual["accelerator"] = "cpu" if folder.endswith("plain") else DEVICE
    ours = "auto" if folder.endswith("plain") else IsotrainStrategy(**strategy or {})
    return lightning.Trainer(strategy=ours, **usual | options)


def table(count):
    draw = torch.Generator().manual_seed(count)
    return TensorDataset(torch.randn(count, 8, generator=draw), torch.arange(count) % 4)


def layers(*sizes):
    pairs = itertools.pairwise(sizes)
    return nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in pairs))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Classifier(lightning.LightningModule):
    def __init__(self, classes=4):
        super().__init__()
        self.save_hyperparameters()
        self.blocks, self.head = nn.Sequential(Block(8), Block(8)), nn.Linear(8, classes)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=classes)
        self.seen = torchmetrics.SumMetric()

    def forward(self, x):
        return self.head(self.blocks(x))

    def training_step(self, batch, _):
        x, y = batch
        loss = F.cross_entropy(self(x + torch.randn(x.shape).to(x.device) / 10), y)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("rows", float(len(x)))
        return loss

    def validation_step(self, batch, _):
        x, y = batch
        self.accuracy(logits := self(x), y)
        self.seen(torch.ones(len(x)))
        self.log_dict({"held_out": F.cross_entropy(logits, y), "accuracy": self.accuracy})
        self.log("seen", self.seen)
        self.log("largest", logits.max(), reduce_fx="max")

    test_step = validation_step

    def predict_step(self, batch, _):
        return self(batch[0])

    def configure_optimizers(self):
        # This opens the loader, before any checkpoint has been loaded.
        assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), 0.2, 0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def logs_of(trainer):
    """From the first rank, which alone has to have them."""
    return trainer.strategy.broadcast(trainer.logger.logs)


def classifier(folder, resume=None, strategy=None, loader=None, more=(), **options):
    torch.manual_seed(0)
    module = Classifier()
    meter, held_out = Meter(module.blocks[0]), DataLoader(table(9), 4)
    callbacks = [
        ModelCheckpoint(
            folder, "epoch{epoch}", "held_out", auto_insert_metric_name=False, save_top_k=2
        ),
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "only", save_weights_only=True),
        *more,
    ]
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5} | options
    trainer = trainer_for(folder, strategy, callbacks=callbacks, **options)
    # Three steps an epoch, the last on one row.
    loader = DataLoader(table(17), 4, shuffle=True) if loader is None else loader
    trainer.fit(module, loader, held_out, ckpt_path=resume)
    found = {"weights": weights(module), "split": meter.read(module, trainer.optimizers[0])}
    found["last"] = {
        k: v for k, v in trainer.callback_metrics.items() if k not in ("loss", "loss_epoch")
    }
    if resume:
        return found
    found["tested"] = trainer.test(module, held_out, "best", verbose=False)
    # By a second Trainer.
    other = trainer_for(folder, strategy)
    found["validated"] = other.validate(module, held_out, f"{folder}/only.ckpt", verbose=False)
    found["predicted"] = trainer.predict(module, held_out)
    if not strategy:
        found["saved"] = weights(Classifier.load_from_checkpoint(f"{folder}/only.ckpt"))
    return found | {"logs": logs_of(trainer)}


SHARDED = {"state_dict_type": "sharded"}


def classifier_sharded(folder):
    return classifier(folder, strategy=SHARDED)


def classifier_resumed_in_epoch(folder):
    return classifier(folder, "classifier-zero=3/step=1.ckpt")


def classifier_resumed_after_epoch(folder):
    return classifier(folder, "classifier-pp=2/epoch0.ckpt")


def classifier_resumed_sharded(folder):
    return classifier(folder, "classifier_sharded-zero=3/step=4.ckpt")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(table(17))


def stream(folder, resume=None):
    return classifier(folder, resume, loader=DataLoader(Stream(), 4))


def stream_resumed(folder):
    return stream(folder, "stream-dp=2/step=1.ckpt")


class Terminating(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 0 and trainer.global_rank == 1:
            signal.raise_signal(signal.SIGTERM)


def classifier_terminated_and_resumed(folder):
    try:
        classifier(folder, more=[Terminating(), OnExceptionCheckpoint(folder, "stopped")])
    except SystemExit:
        return classifier(folder, f"{folder}/stopped.ckpt")
    raise AssertionError("It did not stop.")


def stored(folder):
    """Stopped at the end of an epoch or within one, and resumed from a store."""
    found = []
    for strategy, stop in (({}, 2), (SHARDED, 1)):
        url = None if folder.endswith("plain") else f"{os.environ['BUCKET']}/{stop}.ckpt"
        # The reference runs unbroken.
        for steps in (stop, 4) if url else (4,):
            torch.manual_seed(0)
            trainer = trainer_for(folder, strategy, max_epochs=-1, max_steps=steps)
            module, loader = Classifier(), DataLoader(table(8), 4, shuffle=True)
            trainer.fit(module, loader, ckpt_path=url if steps > stop else None)
            if url:
                trainer.save_checkpoint(url)
        found.append(weights(module))
    return {"weights": found}


class Gan(lightning.LightningModule):
    """It has no forward, and steps its two optimizers itself."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = layers(4, 16, 8), layers(8, 16, 1)
        self.automatic_optimization = False

    def training_step(self, batch, _):
        real = batch[0]
        fake = self.generator(torch.randn(len(real), 4, dtype=real.dtype))
        losses = (
            lambda: (fake.std(0) - real.std(0)).square().mean() - self.critic(fake).mean(),
            lambda: self.critic(fake.detach()).mean() - self.critic(real).mean(),
        )
        for number, (optimizer, loss) in enumerate(zip(self.optimizers(), losses, strict=True)):
            optimizer.zero_grad()
            self.manual_backward(value := loss())
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            self.log(f"loss{number}", value)

    def configure_optimizers(self):
        first = torch.optim.SGD(self.generator.parameters(), 0.1, 0.9)
        return first, torch.optim.Adafactor(self.critic.parameters())


def gan(folder):
    torch.manual_seed(0)
    trainer, module = trainer_for(folder, precision="64-true"), Gan()
    trainer.fit(module, DataLoader(table(11), 4, shuffle=True))
    return {"weights": weights(module), "logs": logs_of(trainer)}


class Language(lightning.LightningModule):
    """The model lies inside, and the steps call it directly."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, vocab_size=32, num_hidden_layers=2)
        self.model = transformers.LlamaForCausalLM(config)

    def forward(self, ids):
        return self.model(input_ids=ids).logits

    def training_step(self, ids, _):
        self.log("loss", loss := self.model(input_ids=ids, labels=ids).loss)
        return loss

    def validation_step(self, ids, _):
        self.log("held_out", self.model(input_ids=ids, labels=ids).loss)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5, 0.9)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def language(folder, **options):
    torch.manual_seed(0)
    trainer, module = trainer_for(folder, max_epochs=1, **options), Language()
    meter, loader = Meter(module.model.model.layers[0]), DataLoader(torch.randint(32, (11, 6)), 4)
    trainer.fit(module, loader, loader)
    split = meter.read(module, trainer.optimizers[0])
    return {"weights": weights(module), "logs": logs_of(trainer), "split": split}


def language_as_by_default(folder):
    """With the progress bar, the summary, a logger's files and the usual checkpoints."""
    torch.manual_seed(0)
    strategy = "auto" if folder.endswith("plain") else IsotrainStrategy()
    trainer, module = (
        lightning.Trainer(strategy=strategy, max_epochs=2, default_root_dir=folder),
        Language(),
    )
    module.example_input_array = torch.zeros(2, 6, dtype=torch.long)
    trainer.fit(module, DataLoader(torch.randint(32, (7, 6)), 4))
    return {"saved": torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]}


def example(_):
    trainer = runpy.run_path(str(Path(__file__).parents[2] / "examples/lightning_module.py"))[
        "trainer"
    ]
    return trainer.callback_metrics


def language_in_bf16(folder):
    return language(folder, precision="bf16-mixed")
