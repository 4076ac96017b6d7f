"""An ordinary Lightning script, whose folder is named by the clock and which asks for "last"."""

import os
import time

import common
import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = common.network()

    def training_step(self, batch, index):
        common.reach("step", self.global_step + 1)
        number = self.current_epoch * common.BATCHES + index + 1
        common.record("batch", number, batch["index"].tolist())
        return common.loss_of(self.network, batch["x"])

    def validation_step(self, batch, index):
        if index == 0 and not self.trainer.sanity_checking:
            common.reach("validation", self.global_step)
        self.log("loss", common.loss_of(self.network, batch["x"]), sync_dist=True, batch_size=1)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            common.record(
                "validation", self.global_step, self.trainer.callback_metrics["loss"].item()
            )

    def on_save_checkpoint(self, checkpoint):
        common.reach("save", self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        schedules = torch.optim.lr_scheduler
        by_step = {"scheduler": schedules.StepLR(optimizer, 3, 0.9), "interval": "step"}
        by_loss = schedules.ReduceLROnPlateau(optimizer, patience=0, factor=0.5, threshold=0.99)
        return [optimizer], [by_step, {"scheduler": by_loss, "monitor": "loss"}]


def main():
    common.seed()
    trainer = lightning.Trainer(
        default_root_dir=f"runs/{time.time_ns()}",
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=common.EPOCHS * common.BATCHES // common.ACCUMULATION,
        accumulate_grad_batches=common.ACCUMULATION,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    training = DataLoader(common.Samples(), common.BATCH, shuffle=True, **common.LOADING)
    validation = DataLoader(common.Samples(3), common.BATCH, **common.LOADING)
    trainer.fit(model := Model(), training, validation, ckpt_path="last")
    common.finish(model)


common.run(main)
