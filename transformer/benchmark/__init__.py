"""What `transformer benchmark` and `train --dry-run` measure. The peers are in `benchmarks/`."""
