"""Give every Trainer of transformers our callback. Lightning has an entry point for this."""

import sys
from typing import Any

from ddplaunch.rank.frameworks.transformers import make_callback


def install() -> None:
    trainer: Any = sys.modules["transformers.trainer"]
    if callback := make_callback(trainer):
        trainer.DEFAULT_CALLBACKS.append(callback)
