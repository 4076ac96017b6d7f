"""An ordinary Lightning script. When Slurm warns it, it saves, is requeued and resumes."""

import os
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=300,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(torch.randn(2048, 4), batch_size=8, shuffle=True)
    trainer.fit(model := Model(), loader)
    print(f"finished at step {trainer.global_step}: {model.layer.weight.tolist()}")
