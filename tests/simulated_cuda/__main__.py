"""`python -m tests.simulated_cuda COMMAND...` runs it on simulated cards, and fails on a race."""

import os
import subprocess
import sys
import tempfile

from tests.simulated_cuda import BUILT, CARDS_VARIABLE, HERE, RACES_VARIABLE, SOURCES

built, sources = BUILT / "device.so", (HERE / "build.py", *SOURCES.iterdir())
if not built.exists() or any(file.stat().st_mtime > built.stat().st_mtime for file in sources):
    without = {name: value for name, value in os.environ.items() if name != CARDS_VARIABLE}
    if subprocess.run([sys.executable, "-m", f"{__package__}.build"], env=without).returncode:
        sys.exit(2)

with tempfile.NamedTemporaryFile("r", prefix="races-") as races:
    path = [str(HERE / "site"), str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    ours = {"PYTHONPATH": os.pathsep.join(path), RACES_VARIABLE: races.name}
    ours["USE_HUB_KERNELS"] = "0"  # transformers would download kernels for a real card.
    status = subprocess.run(
        sys.argv[1:], env={CARDS_VARIABLE: "4", **os.environ, **ours}
    ).returncode
    sys.exit("".join(dict.fromkeys(races)).strip() or status)
