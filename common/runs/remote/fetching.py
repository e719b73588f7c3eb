"""A local copy of a model in a bucket: of a run, a checkpoint, an export or a single file."""

from pathlib import Path

from common.credentials import without_credentials
from common.data.cache.cache import cache_root, key_of
from common.errors import Refusal
from common.runs import manifest
from common.runs.remote.bucket import Bucket
from common.runs.remote.folder import RemoteFolder, checkpoint_of, remote_address


def fetch_model(path: Path, which: str = "latest") -> Path:
    """Of a run, only the checkpoint that `which` chooses has its tensors. A local path stays."""
    if not (address := remote_address(path)):
        return path
    bucket, name = Bucket(address), Path(without_credentials(address)).name
    local = cache_root() / "views" / key_of(address)[:12] / name
    with bucket.refusing("read"):
        if bucket.is_file():
            bucket.download("", local)
            return local
        names = bucket.sizes()
        if not names:
            raise Refusal(f"There is nothing at {address}.", "Check the address.")
        run, found, step = address.rpartition("/checkpoints/")
        if found and manifest.FILE_NAME in names:
            (folder := RemoteFolder(run)).refresh()
            folder.fetch(chosen := folder.checkpoints.folder / step, again=False)
            return chosen
        if not any(map(checkpoint_of, names)):
            for name in names:
                if "/" not in name and name.endswith((".json", ".safetensors")):
                    bucket.download(name, local / name)
            return local
    (folder := RemoteFolder(address)).refresh()
    checkpoint = folder.checkpoints.choose(which)
    # A live run may have pruned it in the meantime.
    if checkpoint and checkpoint.warnings:
        folder.refresh()
        folder.checkpoints.choose(which)
    return folder.path
