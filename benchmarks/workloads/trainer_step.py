"""One step of transformers' Trainer on a small GPT-2."""

import tempfile

import torch
from measuring import after_step
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=64, n_positions=16))
tokens = torch.arange(16)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=1,
        per_device_train_batch_size=2,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    samples = [{"input_ids": tokens, "labels": tokens}] * 64
    Trainer(model, arguments, train_dataset=samples).train()
after_step()
