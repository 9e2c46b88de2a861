"""`python -m tilemul`, the same as the `tilemul` command."""

import sys

from tilemul._cli import main

if __name__ == "__main__":
    sys.exit(main())
