# Four runs on two nodes each. From the top of the repository:
#   ddplaunch sbatch --config examples/job.yaml --submit
version: 1
name: example
nodes: 2
gpus_per_node: 2
cpus_per_gpu: 2
time: 30m

script: examples/train.py
args: [--steps, 200]
sweep:
  lr: [1e-3, 3e-4]
  seed: [0, 1]

env:
  NCCL_DEBUG: WARN
launch:
  max_restarts: 1
sbatch:
  output: logs/example-%A_%a.out
