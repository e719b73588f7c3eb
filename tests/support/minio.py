"""A real S3 server on loopback."""

import os
import shutil
import subprocess
import urllib.request
from contextlib import suppress

import fsspec

from common.distributed.network import free_port
from tests.support.processes import REPOSITORY, wait_for

KEYS = {"AWS_ACCESS_KEY_ID": "anyrank-test", "AWS_SECRET_ACCESS_KEY": "anyrank-test"}


def program():
    return shutil.which("minio", path=f"{REPOSITORY}/.venv-minio/bin:{os.environ['PATH']}")


class Minio:
    def __init__(self, folder):
        self.folder = folder
        self.host = f"127.0.0.1:{free_port()}"
        self.env = KEYS | {"AWS_ENDPOINT_URL": f"http://{self.host}", "AWS_MAX_ATTEMPTS": "1"}
        self.start()
        key, secret = KEYS.values()
        self.files = fsspec.filesystem(
            "s3",
            key=key,
            secret=secret,
            endpoint_url=f"http://{self.host}",
            use_listings_cache=False,
        )
        self.files.mkdir("bucket")

    def start(self):
        user, password = KEYS.values()
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(self.folder)}
        self.process = subprocess.Popen(
            [program(), "server", "--quiet", "--address", self.host, self.folder / "data"],
            env=quiet | {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(self._is_ready)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def published(self, run):
        names = self.files.find(f"bucket/{run}/checkpoints")
        return sorted(int(n.split("/")[-2][5:]) for n in names if n.endswith("/manifest.json"))

    def copy_of(self, run, target):
        self.files.get(f"bucket/{run}/", f"{target}/", recursive=True)
        return target

    def _is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"http://{self.host}/minio/health/cluster"):
            return True
        return False
