"""``python -m lightning_tasks``, which is also the form that torchrun takes."""

import sys

from lightning_tasks.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
