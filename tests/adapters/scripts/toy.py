"""What the scripts share: flags, data, a network, their result, and faults.

FAULT=stop:4 signals rank 0 after update 4, and kill:4 kills it there, once. PAUSE slows each
step, until Slurm has requeued the job.
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import IterableDataset


def flags():
    parser = argparse.ArgumentParser()
    for name, default in {"epochs": 3, "steps": -1, "accumulate": 2, "samples": 22}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--precision", default="no")
    parser.add_argument("--resume", default=None)
    parser.add_argument("--plain", action="store_true", help="No shuffling and no noise.")
    parser.add_argument("--stream", action="store_true")
    return parser.parse_args()


def pairs(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return list(zip(x, (x.sum(1) > 0).long(), strict=True))


def texts(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 16, (3 + n % 5,), generator=generator).tolist() for n in range(count)]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def network(is_plain):
    noisy = [] if is_plain else [nn.BatchNorm1d(8), nn.Dropout(0.2)]
    return nn.Sequential(nn.Linear(4, 8, bias=is_plain), *noisy, nn.Tanh(), nn.Linear(8, 2))


def language_model(is_plain):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 16}
    dropout = 0.0 if is_plain else 0.2
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=dropout))


def write_result(model, **more):
    weights = torch.cat([tensor.flatten().cpu().double() for tensor in model.state_dict().values()])
    Path("out").mkdir(exist_ok=True)
    Path("out/result.json").write_text(json.dumps({"weights": weights.tolist(), **more}))


def _after_update(optimizer, *_):
    if "SLURM_RESTART_COUNT" not in os.environ:
        time.sleep(float(os.environ.get("PAUSE", 0)))
    for fault in filter(None, os.environ.get("FAULT", "").split(",")):
        (kind, step), mark = fault.split(":"), Path(f"fault-{fault}")
        counts = [int(state["step"]) for state in optimizer.state.values()]
        is_due = max(counts, default=0) == int(step) and not mark.exists()
        if is_due and os.environ.get("RANK", "0") == "0":
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGTERM)


register_optimizer_step_post_hook(_after_update)
