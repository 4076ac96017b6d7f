NAME = "own secrets"
