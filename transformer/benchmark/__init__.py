"""`transformer benchmark` and `train --dry-run`. Comparisons with other toolkits are in the top-level benchmarks/."""
