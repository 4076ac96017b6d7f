"""This package has what `resumable`, Lightning and the Trainer share, to resume a run exactly."""
