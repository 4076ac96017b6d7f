NAME = "own ddp"
