"""Train a small character-level transformer with DDP, and print a sample.

    ddplaunch --nproc-per-node 4 --device cpu examples/train.py

Every rank draws the same global batch and takes its own slice, so the run is the same for any
number of ranks. With --checkpoints it saves now and then and when Slurm warns it, and resumes.
"""

import argparse
import pydoc_data.topics
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ddplaunch

CONTEXT, WIDTH = 48, 64


class Transformer(nn.Module):
    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.symbol, self.position = nn.Embedding(symbols, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, symbols))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        length = ids.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=ids.device)
        hidden = self.symbol(ids) + self.position.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


@torch.no_grad()
def sample(model: nn.Module, symbols: list[str], ids: torch.Tensor, length: int = 200) -> str:
    for _ in range(length):
        chances = model(ids[None, -CONTEXT:])[0, -1].div(0.7).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(chances, 1)])
    return "".join(symbols[index] for index in ids.tolist())


def show_progress(step: int, steps: int, loss: float) -> None:
    line = f"step {step}/{steps} loss {loss:.6f}"
    if sys.stdout.isatty():
        print(f"\r[{'#' * (30 * step // steps):<30}] {line}", end="\n" if step == steps else "")
    else:
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--text", type=Path, help="a text file (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=32, help="sequences a step, over all ranks")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoints", help="a folder to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    args = parser.parse_args()

    ctx = ddplaunch.init(defer_term=True)
    print(f"rank {ctx.rank} of {ctx.world_size} on {socket.gethostname()}, {ctx.device}")
    if args.batch < ctx.world_size:
        parser.error(f"--batch must be at least the number of ranks, {ctx.world_size}")
    topics = pydoc_data.topics.topics.values()
    text = args.text.read_text(errors="replace") if args.text else "\n".join(topics)
    symbols = sorted(set(text))
    index = {symbol: number for number, symbol in enumerate(symbols)}
    data = torch.tensor([index[symbol] for symbol in text])

    torch.manual_seed(args.seed)
    model = ctx.wrap(Transformer(len(symbols)))
    # DDP reorders its sums after the first backward pass. With that out of the way, a resumed
    # run equals an uninterrupted one to the last bit.
    model(data[None, :2].to(ctx.device)).sum().backward()
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    done = 0
    if args.checkpoints and (state := ddplaunch.load_checkpoint(args.checkpoints)):
        model.module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        if ctx.is_main:
            print(f"resumed after step {done}")

    for step in range(done + 1, args.steps + 1):
        draw = torch.Generator().manual_seed(args.seed * 1_000_003 + step)
        starts = torch.randint(len(data) - CONTEXT, (args.batch, 1), generator=draw)
        batch = data[starts[ctx.rank :: ctx.world_size] + torch.arange(CONTEXT + 1)].to(ctx.device)
        logits = model(batch[:, :-1]).transpose(1, 2)
        total = nn.functional.cross_entropy(logits, batch[:, 1:], reduction="sum")
        share = total / (args.batch * CONTEXT)  # of the global mean, even if slices differ in size
        optimizer.zero_grad()
        (share * ctx.world_size).backward()  # DDP averages over the ranks
        optimizer.step()

        if step == 1 or step % 10 == 0 or step == args.steps:
            dist.all_reduce(loss := share.detach())
            if ctx.is_main:
                show_progress(step, args.steps, loss.item())
        is_due = step % args.save_every == 0 or step == args.steps
        if args.checkpoints and ((stop := ctx.should_stop()) or is_due):
            state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
            ddplaunch.save_checkpoint({**state, "step": step}, args.checkpoints)
            if stop and step < args.steps:
                ctx.requeue()

    if ctx.is_main:
        print("sample:", sample(model.module, symbols, data[:20].to(ctx.device)), sep="\n")


if __name__ == "__main__":
    main()
