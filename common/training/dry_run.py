"""--dry-run and --list-settings: say what would happen, without meeting other ranks or writing."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from common.credentials import without_credentials
from common.data.shards.listing import is_pattern
from common.distributed.bootstrap import backend_for
from common.distributed.environment import choose_device, describe_device, read_placement
from common.distributed.world import World
from common.engine.plan import Plan
from common.errors import ExitStatus, Refusal
from common.settings.batch_advice import idle_warning, require_usable_layout
from common.settings.listing import list_settings
from common.urls import address_of


def describe(make_plan: Callable[[], Plan]) -> int:
    try:
        plan = make_plan()
        text = list_settings(plan.given) if plan.request.list_settings else _plan_as_json(plan)
    except Refusal as refusal:
        print(refusal.message, file=sys.stderr)
        return ExitStatus.REFUSED
    for notice in plan.notices:
        print(notice, file=sys.stderr)
    # One write, so that the plans of several ranks do not interleave.
    sys.stdout.write(text + "\n")
    return ExitStatus.FINISHED


def _plan_as_json(plan: Plan) -> str:
    settings, placement = plan.settings, read_placement(os.environ)
    saved = plan.saved.steps()
    is_read = not (saved or address_of(settings.init_from or ""))
    for path in (settings.data.path, settings.init_from if is_read else None):
        if path and not (Path(path).expanduser().exists() or address_of(path) or is_pattern(path)):
            raise Refusal(f"{path} does not exist.", "Check the path.")
    require_usable_layout(settings, placement.world_size)
    share = settings.cuda.share
    device = choose_device(placement, settings.device, torch.cuda.device_count(), share)
    facts = dataclasses.asdict(placement)
    warnings = [facts.pop("warning"), idle_warning(settings, placement.world_size)]
    facts |= {
        "backend": backend_for(device, share),
        "device": device,
        "device_mapping": describe_device(device, os.environ),
        "micro_batches": list(World(placement).share(settings.micro_batches)),
        "trainer": plan.definition.name,
        "run_dir": plan.folder.name,
        "saved_steps": saved,
        "warnings": [warning for warning in warnings if warning],
        "config": plan.given.model_dump(mode="json"),
    }
    return json.dumps(without_credentials(facts))
