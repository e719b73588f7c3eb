"""One rank of a trial. It finds its trainer as `verify` did, so both mean the same class."""

import sys

from common.training.command import main
from launch.lookup import trainer_class

if __name__ == "__main__":
    main(trainer_class(sys.argv[1]), sys.argv[2:])
