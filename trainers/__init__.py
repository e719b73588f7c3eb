"""The trainers that come with anyrank. Each runs as `python -m trainers.NAME`."""

TRAINERS = {"biggan": "trainers.biggan.trainer:BigGAN"}
