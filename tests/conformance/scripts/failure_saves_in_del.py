"""A failing rank finishes a slow save in a __del__ while its peer works on."""

import os
import time


class Journal:
    def __init__(self):
        self.file = open("journal.txt", "w")
        self.sleep = time.sleep

    def __del__(self):
        self.sleep(4)
        self.file.write("saved after the error\n")
        self.file.close()


if os.environ["RANK"] == "0":
    journal = Journal()
    raise RuntimeError("the loss diverged")
time.sleep(600)
