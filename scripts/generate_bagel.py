"""`dar generate`, with BAGEL as the default model."""

import sys

from dar.cli import main

if __name__ == "__main__":
    main(["generate", "--model", "ByteDance-Seed/BAGEL-7B-MoT", *sys.argv[1:]])
