"""One model under Lightning or Trainer. The second argument names a mistake."""

import os
import sys

import torch

framework, mistake = sys.argv[1:]
torch.manual_seed(0)
INPUTS = torch.randn(64, 8)
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
trained = net[0] if mistake == "untrained" else net
data, calls = [{"x": x} for x in INPUTS], []


def loss_of(x):
    calls.append(None)
    is_bad = (mistake, os.environ["RANK"], len(calls)) == ("not-finite", "1", 6)
    return (net(x / (not is_bad)) - x.sum(1, keepdim=True)).square().mean()


if framework == "lightning":
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(batch["x"])

        def configure_optimizers(self):
            return torch.optim.AdamW(trained.parameters(), 0.01)

    (model := Model()).net = net
    lightning.Trainer(
        strategy="ddp",
        devices=2,
        max_epochs=3,
        accumulate_grad_batches=2,
        use_distributed_sampler=mistake != "same-data",
        barebones=True,
    ).fit(model, torch.utils.data.DataLoader(data, 2, shuffle=True))
else:
    import transformers

    class Model(torch.nn.Module):
        def forward(self, x):
            return {"loss": loss_of(x)}

    (model := Model()).net = net
    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
    )
    optimizers = torch.optim.AdamW(trained.parameters(), 0.01), None
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train()
