"""Finding the diffusion in one of the original's snapshots."""

from common.foreign.pickled_modules import PickledModule
from trainers.stylegan2.snapshots import Snapshot


def feature_network_in(snapshot: Snapshot) -> PickledModule | None:
    return (
        snapshot.modules["D"].children.get("feature_network") if "D" in snapshot.modules else None
    )


def diffusion_in(snapshot: Snapshot) -> PickledModule | None:
    features = feature_network_in(snapshot)
    return features.children.get("diffusion") if features else None
