"""One step of Lightning's Trainer."""

import os

import lightning
import torch
from measuring import after_step


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


ranks = int(os.environ.get("WORLD_SIZE", 1))
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=ranks,
    strategy="ddp" if ranks > 1 else "auto",
    max_steps=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 16), batch_size=2))
after_step()
