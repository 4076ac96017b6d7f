#!/bin/bash
# Several nodes with one GPU each: one rank on each node.
# Written by ddplaunch 0.1.0.
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=2
#SBATCH --time=00:30:00
#SBATCH --output=train-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@120

set -e

# ddplaunch calls srun itself.
exec python -m ddplaunch examples/train.py
