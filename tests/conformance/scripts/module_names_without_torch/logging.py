NAME = "own logging"
