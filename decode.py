"""The same as `transformer decode`. See --help."""

import sys

from transformer.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["decode", *sys.argv[1:]]))
