"""Tiny trainings that shuffle and have dropout. Each calls `on_step` before a step, and digests its weights."""

import hashlib
import os

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
# Lightning removes the variable after a training.
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def digest(model):
    weights = (one.detach().cpu().numpy().tobytes() for one in model.state_dict().values())
    return hashlib.sha256(b"".join(weights)).hexdigest()[:12]


def with_lightning(options, on_step, *, package="lightning", loader=(), patience=None, lr=0.05, **settings):
    """Twelve steps in three epochs. With `options` of None, it has no RayflowCallback."""
    import importlib

    import torch

    pl = importlib.import_module(package if package != "lightning" else "lightning.pytorch")

    class Model(pl.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

        def training_step(self, batch, index):
            on_step(self.global_step)
            self.log("loss", loss := (self.net(batch[0]) - batch[1]).square().mean())
            return loss

        def validation_step(self, batch, index):
            # The first epoch is the best, so that a retry has to remember it.
            self.log("score", float(self.current_epoch), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}

    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(16 * RANKS, 3), torch.randn(16 * RANKS, 1))
    callbacks = [best := pl.callbacks.ModelCheckpoint(monitor="score")]
    if patience:
        callbacks.append(pl.callbacks.EarlyStopping("score", patience=patience))
    if options is not None:
        callbacks.append(importlib.import_module(f"rayflow.integrations.{package}").RayflowCallback(**options))
    loader = dict(loader)
    if loader.pop("has_generator", False):
        loader["generator"] = torch.Generator().manual_seed(5)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    trainer = pl.Trainer(
        callbacks=callbacks, devices=RANKS, **quiet | {"max_epochs": 3, "accelerator": "cpu"} | settings
    )
    batches = torch.utils.data.DataLoader(data, 4, shuffle=True, **loader)
    trainer.fit(model := Model(lr), batches, torch.utils.data.DataLoader(data, 16))
    best_epoch = torch.load(best.best_model_path, weights_only=False)["epoch"]
    return [digest(model), best_epoch, trainer.callback_metrics["score"].item()]


def with_transformers(options, on_step, *, patience=None, **settings):
    """Twelve steps in three epochs. With `options` of None, it has no RayflowCallback."""
    import torch
    import transformers

    class Stepping(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **others):
            on_step(state.global_step)

    transformers.set_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0)
    rows = torch.randint(16, (16 * RANKS, 6))
    data = [{"input_ids": row, "labels": row} for row in rows]
    usual = {"num_train_epochs": 3, "per_device_train_batch_size": 4, "learning_rate": 0.01, "use_cpu": True}
    quiet = {"logging_steps": 1, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", **usual | quiet | settings)
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[Stepping()])
    if patience:
        trainer.add_callback(transformers.EarlyStoppingCallback(patience))
    if options is not None:
        from rayflow.integrations.huggingface import RayflowCallback

        trainer.add_callback(RayflowCallback(**options))
    trainer.train()
    return [digest(model), trainer.state.global_step]
