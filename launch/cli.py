"""Puts the subcommands together."""

import typer

from launch import (
    data,
    doctor,
    evaluate,
    export,
    importing,
    new,
    run,
    sample,
    status,
    stop,
    submit,
    takes,
)
from launch.refusing import refusing
from launch.report.command import report
from launch.verify.command import verify

app = typer.Typer(
    help="Train generative models under torchrun or SLURM, on any number of processes.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_PASSES_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}

app.command(context_settings=_PASSES_FLAGS_ON)(refusing(run.run))
app.command(context_settings=_PASSES_FLAGS_ON)(refusing(submit.submit))
app.command()(refusing(status.status))
app.command()(refusing(stop.stop))
app.command()(refusing(report))
app.command()(refusing(sample.sample))
app.command()(refusing(evaluate.evaluate))
app.command("import")(refusing(importing.import_checkpoint))
app.command()(refusing(export.export))
app.command()(refusing(new.new))
app.command(context_settings=_PASSES_FLAGS_ON)(refusing(verify))
app.command()(refusing(doctor.doctor))

data_app = typer.Typer(
    help="Check or convert training data.", no_args_is_help=True, rich_markup_mode=None
)
data_app.command()(refusing(data.check))
data_app.command()(refusing(data.convert))
data_app.command()(refusing(takes.example))
app.add_typer(data_app, name="data")
