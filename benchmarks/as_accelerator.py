"""Runs a `transformer` command on a CPU with a GPU's forms and precision, to check their quality. It is slow.

python benchmarks/as_accelerator.py train --config benchmarks/recipes/tatoeba.toml …
"""

import sys

from transformer import tune_process

if __name__ == "__main__":
    tune_process()
    from transformer.cli.main import main
    from transformer.kernels import hardware

    hardware.hardware_of = lambda _: hardware.Hardware("gpu", bfloat16=True)
    sys.exit(main(sys.argv[1:]))
