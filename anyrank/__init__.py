"""The public API: what your own script, trainer or tracker needs. See docs/api.md."""

from typing import TYPE_CHECKING

from anyrank import lazy, pictures as pictures

if TYPE_CHECKING:
    from common.checks.merging import merge_buffers as merge_buffers
    from common.compile.modules import Method as Method
    from common.data.dataset import Dataset as Dataset
    from common.data.shards.dataset import Shards as Shards
    from common.data.streams.dataset import Stream as Stream
    from common.data.torch_data import TorchData as TorchData
    from common.distributed.activity import long_work as long_work
    from common.distributed.bootstrap import bootstrap as bootstrap
    from common.distributed.chunks import in_chunks as in_chunks
    from common.distributed.slices import full_state_dict as full_state_dict
    from common.distributed.world import World as World
    from common.errors import Failure as Failure, Refusal as Refusal
    from common.files import write_atomically as write_atomically
    from common.monitoring.trackers import TrackedRun as TrackedRun, Tracker as Tracker
    from common.nn.averaging import (
        follow as follow,
        frozen_copy as frozen_copy,
        update_average as update_average,
    )
    from common.nn.penalties import differentiable_twice as differentiable_twice
    from common.pictures.sampling.output import save_images as save_images
    from common.runs.imported import (
        Imported as Imported,
        ImportRequest as ImportRequest,
        merged_facts as merged_facts,
    )
    from common.runs.scores import Evaluation as Evaluation, Goal as Goal
    from common.runs.stored import (
        GENERATOR as GENERATOR,
        MissingPart as MissingPart,
        PartReader as PartReader,
        StoredModel as StoredModel,
        find_model as find_model,
    )
    from common.settings.layers import Layer as Layer, as_layer as as_layer
    from common.settings.run import (
        DataSettings as DataSettings,
        RunSettings as RunSettings,
        ScoreSettings as ScoreSettings,
    )
    from common.settings.schema import (
        FIXED as FIXED,
        PATH as PATH,
        Section as Section,
        Span as Span,
        samples_in as samples_in,
    )
    from common.state.state import Tensors as Tensors
    from common.step.effects import (
        on_commit as on_commit,
        once_per_phase as once_per_phase,
        report as report,
    )
    from common.step.micro_batch import Loss as Loss, MicroBatch as MicroBatch
    from common.step.seeds import (
        numpy_generator as numpy_generator,
        seed_for as seed_for,
        seeded as seeded,
    )
    from common.step.step import Step as Step
    from common.step.untraced import is_tracing as is_tracing, untraced as untraced
    from common.training.command import main as main
    from common.training.library.run import LibraryRun as LibraryRun
    from common.training.requests import (
        OutputFile as OutputFile,
        ProjectRequest as ProjectRequest,
        SampleRequest as SampleRequest,
    )
    from common.training.run import Run as Run
    from common.training.trainer import Trainer as Trainer
    from trainers import load_generator as load_generator

lazy.attach(__name__)
