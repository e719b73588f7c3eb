"""The template, with habits that break the promise."""

from tests.support.processes import REPOSITORY

LOSS = "return (self.model("


STEP = '        step.optimize("denoise"'


BUILD = "        width = settings.width"


# Each fault as what it puts before some lines of the template.
FAULTS = {
    "counts": {BUILD: "self.seen = torch.zeros(())", LOSS: "self.seen += micro.data.mean()"},
    "schedules": {
        BUILD: "globals()['n'] = 0",
        STEP: "global n; n += 1; self.optimizer.param_groups[0]['lr'] = 0.01 / n",
    },
    "seeds": {LOSS: "import os; torch.manual_seed(int(os.environ.get('RANK', 0)) + micro.index)"},
}


def write_trainer(folder, fault=None):
    lines = []
    for line in (REPOSITORY / "launch" / "template.py").read_text().splitlines():
        for marker, code in FAULTS.get(fault, {}).items():
            lines += [f"        {code}"] * (marker.strip() in line)
        lines.append(line)
    (folder / "mine.py").write_text("\n".join(lines))
