"""`python -m transformer` is the same as the `transformer` command."""

import sys

from transformer.cli.main import main

sys.exit(main())
