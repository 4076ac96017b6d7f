#!/bin/bash
# One node with several GPUs: one rank for each GPU.
# Written by ddplaunch 0.1.0.
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-gpu=2
#SBATCH --time=00:30:00
#SBATCH --output=train-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@120

set -e

# ddplaunch calls srun itself.
exec python -m ddplaunch examples/train.py
