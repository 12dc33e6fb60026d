"""Fits under Lightning on two ranks, resumes from checkpoints, and writes the tiles that each rank saw."""

import gc
import json
import logging
import os
import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

from tilestream import TileStream, UniformSampler

OUT, SLIDES = Path(sys.argv[1]), sys.argv[2:]


class Model(lightning.LightningModule):
    def __init__(self, sampler):
        super().__init__()
        self.layer, self.sampler, self.seen = torch.nn.Linear(3, 1), sampler, []

    def train_dataloader(self):
        return TileStream(SLIDES, 128, 1.0, None, self.sampler, 4 if self.sampler else 32, self.device)

    def training_step(self, batch, _):
        self.seen.append(batch.coords.tolist())
        return self.layer(batch.images[:, 0, 0].to(self.dtype)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit(sampler, options, checkpoint=None, callback=None):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=LightningEnvironment(),
        callbacks=callback,
        enable_checkpointing=bool(callback),
        **quiet | options,
    )
    trainer.fit(model := Model(sampler), ckpt_path=checkpoint)
    trainer.strategy.barrier()
    return model.seen


def fit_and_resume(name, sampler, every, stops, **options):
    """Without `stops`, resume just before, at and just after the end of the first of two epochs."""
    callback = ModelCheckpoint(OUT / name, "{step}", save_top_k=-1, every_n_train_steps=every)
    whole = fit(sampler, options, callback=callback)
    stops = stops or [len(whole) // 2 + offset for offset in (-1, 0, 1)]
    return {"whole": whole} | {done: fit(sampler, options, OUT / name / f"step={done}.ckpt") for done in stops}


def run(rank):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.distributed.init_process_group("gloo", f"file://{OUT}/group", rank=rank, world_size=2)
    seen = {
        "steps": fit_and_resume("steps", UniformSampler(steps=3), 1, None, max_epochs=2),
        "epochs": fit_and_resume("epochs", UniformSampler(steps=3), None, [3], max_epochs=2, precision="64-true"),
        "endless": fit_and_resume("endless", UniformSampler(), 1, [2], max_steps=6),
        "grid": fit_and_resume("grid", None, 1, None, max_epochs=2),
        "limited": fit_and_resume("limited", UniformSampler(), None, [2], max_epochs=2, limit_train_batches=2),
    }
    (OUT / f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gc.freeze()  # Each fit collects garbage, which would go through everything that was imported.
    # Forking lets the ranks share the imports, which take most of the time.
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
