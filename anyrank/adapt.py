"""`import anyrank.adapt`, at the top of a script for Trainer, Accelerate or Lightning.

It is needed only under plain torchrun, srun or python. See docs/libraries.md.
"""

import sys
from pathlib import Path

from anyrank.adapters.installing import install
from anyrank.adapters.sources import names_used_by

if not names_used_by(Path(getattr(sys.modules["__main__"], "__file__", ""))).starts_by_itself:
    install()
