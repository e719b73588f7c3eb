"""Runs commands as forks of a process that has imported the libraries, which takes many seconds."""

import gc
import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

from common.files import write_atomically

if __name__ == "__main__":
    for name in sys.argv[2:]:
        importlib.import_module(name)
    inspect.stack()  # torchrun calls it, and the first call looks up the file of every module.
    gc.freeze()  # A run looks through all objects.
    while True:
        request = json.loads(Path(sys.argv[1]).read_text())
        with open(request.pop("log"), "w") as log:
            status = subprocess.run(**request, stdout=log, stderr=log).returncode
        write_atomically(Path(f"{log.name}.status"), str(status))
