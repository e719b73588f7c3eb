"""The StyleGAN family's flags for `anyrank sample`."""

from pathlib import Path

from anyrank import Section


class StyleFlags(Section):
    projected: Path | None = None
    """For the StyleGAN family: a projected_w.npz, or a folder of them, as the first samples."""
