"""An ordinary script for transformers' Trainer, which does not ask to resume."""

import os

import common
import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = common.network()

    def forward(self, index, x, return_loss=True):
        state = trainer.state
        common.reach(
            *(
                ("step", state.global_step + 1)
                if self.training
                else ("validation", state.global_step)
            )
        )
        if self.training:
            used[state.global_step] = used.get(state.global_step, 0) + 1
            number = state.global_step * common.ACCUMULATION + used[state.global_step]
            common.record("batch", number, index.tolist())
        return {"loss": common.loss_of(self.network, x)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        samples = common.Samples()
        samples.has_noise = bool(common.WORKERS)  # Only a worker's own noise can be replayed.
        return map(samples.__getitem__, range(len(samples)))


class Records(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **_):
        common.record("validation", state.global_step, metrics["eval_loss"])


class Trainer(transformers.Trainer):
    def _save_rng_state(self, folder):  # The weights are written by now, and the state is not.
        common.reach("save", self.state.global_step)
        super()._save_rng_state(folder)


arguments = transformers.TrainingArguments(
    "output",
    num_train_epochs=common.EPOCHS,
    max_steps=12 if "STREAM" in os.environ else -1,
    per_device_train_batch_size=common.BATCH,
    per_device_eval_batch_size=common.BATCH,
    gradient_accumulation_steps=common.ACCUMULATION,
    learning_rate=0.01,
    eval_strategy="epoch",
    save_steps=4,
    save_total_limit=2,
    dataloader_num_workers=common.WORKERS,
    dataloader_persistent_workers=common.LOADING["persistent_workers"],
    dataloader_pin_memory=False,
    ddp_find_unused_parameters=False,
    use_cpu=True,
    disable_tqdm=True,
)
samples = Stream() if "STREAM" in os.environ else common.Samples()
used, data = {}, {"train_dataset": samples, "eval_dataset": common.Samples(3)}
trainer = Trainer(model := Model(), arguments, callbacks=[Records()], **data)
common.seed()
common.run(trainer.train)
common.finish(model)
