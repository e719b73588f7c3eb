"""Finding the extractors' weights: where the user says, in a cache, or at their publisher."""

import importlib
import logging
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from common.errors import Refusal
from common.extras import import_extra

# Each file's name ends in the first digits of its SHA-256.
OFFICIAL_FILES = {
    "inception": "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/"
    "weights-inception-2015-12-05-6726825d.pth",
    "torchvision-inception": "https://download.pytorch.org/models/inception_v3_google-0cc3c7bd.pth",
}
HUB_MODELS = {"dinov2": "facebook/dinov2-small", "resnet50": "microsoft/resnet-50"}
_HUB_FILES = ("config.json", "model.safetensors")
_DOWNLOAD_PATIENCE = 30

log = logging.getLogger("anyrank")


def official_digest(name: str) -> str:
    return Path(OFFICIAL_FILES[name]).stem.rpartition("-")[2]


def find_weights(name: str, given: str | None, setting: str) -> Path:
    """The file of weights, fetched if need be. `setting` is the one that `given` came from."""
    if name in HUB_MODELS:
        return find_on_hub(given or HUB_MODELS[name], setting)
    url = OFFICIAL_FILES[name]
    remedy = f"Fetch {url} on a machine that is online, and set {setting} to the file."
    path = Path(given or Path(torch.hub.get_dir(), "checkpoints", Path(url).name))
    if path.is_file():
        return path
    if given:
        raise Refusal(f"{setting} is {given}, which is no file.", remedy)
    log.info("Fetching %s", url)
    # torch's downloader has no timeout, and a firewall may never answer.
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_PATIENCE)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), official_digest(name), progress=False)
    except (OSError, RuntimeError) as error:
        raise Refusal(f"Cannot fetch Inception's weights: {error}.", remedy) from None
    finally:
        socket.setdefaulttimeout(usual)
    return path


def find_on_hub(model: str, setting: str) -> Path:
    remedy = f"Set {setting} to a folder that holds the model's {' and '.join(_HUB_FILES)}."
    if Path(model).exists() or Path(model).is_absolute():
        folder = Path(model).parent if Path(model).is_file() else Path(model)
        if not all((folder / file).is_file() for file in _HUB_FILES):
            raise Refusal(f"{model} is no whole model.", remedy)
        return folder / _HUB_FILES[-1]
    hub = import_extra("huggingface_hub", "features", "This extractor")
    importlib.import_module("huggingface_hub.utils").disable_progress_bars()
    with suppress(Exception):
        return Path([hub.hf_hub_download(model, f, local_files_only=True) for f in _HUB_FILES][-1])
    log.info("Fetching %s from Hugging Face", model)
    try:
        return Path([hub.hf_hub_download(model, file) for file in _HUB_FILES][-1])
    except Exception as error:  # Its HTTP library, and with it the errors, changes by release.
        cause = str(error).strip().partition("\n")[0]
        raise Refusal(f"Cannot fetch {model}: {cause}", remedy) from None


def load_pretrained(
    folder: Path, kinds: tuple[str, ...], device: torch.device, optional: tuple[str, ...] = ()
) -> Any:
    """A transformers model in eval mode. Only the `optional` weights may be missing."""
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.model_type not in kinds:
        raise ValueError(f"its type is {config.model_type}")
    model, loading = transformers.AutoModel.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if missing := set(loading["missing_keys"]) - set(optional):
        raise ValueError(f"{min(missing)} is missing")
    return model.to(device, torch.float32).eval()
