"""The whole command, for calling from Python."""

from launch.commands import make_app

app = make_app()
