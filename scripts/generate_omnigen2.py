"""`dar generate`, with OmniGen2 as the default model."""

import sys

from dar.cli import main

if __name__ == "__main__":
    main(["generate", "--model", "OmniGen2/OmniGen2", *sys.argv[1:]])
