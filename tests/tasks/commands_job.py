"""Each rank runs the ``paramreg`` commands that its argument lists, as JSON."""

import json
import sys

from paramreg.cli import main

if __name__ == "__main__":
    for command in json.loads(sys.argv[1]):
        assert main(command) == 0
