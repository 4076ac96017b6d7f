"""A script that never imports torch may have modules whose names torch itself needs."""

import logging
import os
import queue
import secrets

import ddp
import psutil

for module in (ddp, logging, psutil, queue, secrets):
    print(f"rank {os.environ['RANK']} has its {module.NAME}\n", end="")
