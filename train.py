"""The same as `transformer train`. See --help."""

import sys

from transformer.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
