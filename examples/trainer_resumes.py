"""An ordinary script for transformers' Trainer. When Slurm warns it, it saves and resumes."""

import os
import time

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        return {"loss": (self.layer(x) - x.sum(1, keepdim=True)).square().mean()}


if __name__ == "__main__":
    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=300,
        learning_rate=0.01,
        save_steps=1000,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    data = [{"x": row} for row in torch.randn(512, 4)]
    trainer = transformers.Trainer(model := Model(), arguments, train_dataset=data)
    trainer.train()
    print(f"finished at step {trainer.state.global_step}: {model.layer.weight.tolist()}")
