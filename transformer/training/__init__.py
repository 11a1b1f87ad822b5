"""Training and fine-tuning. `train.py` is the entry point: `setup.py` opens the run, and `loop.py` runs `step.py`."""
