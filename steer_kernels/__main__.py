"""`python -m steer_kernels`, which is also how torchrun and accelerate start the command."""

import sys

from steer_kernels.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
