NAME = "own psutil"
