"""The datasets that recipes name."""

import string
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nnjax.data.cache import cache_folder

SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/"
SHAKESPEARE_FILES = {"input.txt": "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"}
MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
MNIST_FILES = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


class Dataset(NamedTuple):
    fetch: Callable[[], Path]
    num_outputs: int | None
    """The number of its characters or classes, if that is known without reading it."""


def download(name: str, url: str, checksums: dict[str, str]) -> Path:
    """The cache folder `name`, holding each file from `url` with its SHA-256 checksum verified."""
    import pooch

    folder = cache_folder() / name
    for file, checksum in checksums.items():
        try:
            pooch.retrieve(url + file, f"sha256:{checksum}", file, folder)
        except OSError as error:
            raise OSError(
                f"Could not download {url + file} ({type(error).__name__}). Check the network, or give data.path."
            ) from error
    return folder


def _python_source() -> Path:
    """The top-level modules of the running Python's standard library, where they are plain ASCII, as one file."""
    modules = (module.read_bytes() for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))
    path = cache_folder() / f"python-{sys.version.split()[0]}.txt"
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.writelines(source for source in modules if not source.translate(None, string.printable.encode()))
    return Path(file.name).replace(path)


def _supplied_by_user(name: str) -> Callable[[], Path]:
    def fetch() -> Path:
        raise ValueError(f"nnjax does not download {name}. Give your copy, or other images, as data.path.")

    return fetch


DATASETS = {
    "python-source": Dataset(_python_source, None),
    "shakespeare": Dataset(lambda: download("shakespeare", SHAKESPEARE_URL, SHAKESPEARE_FILES) / "input.txt", 65),
    "mnist": Dataset(lambda: download("mnist", MNIST_URL, MNIST_FILES), 10),
    "cifar10": Dataset(_supplied_by_user("CIFAR-10"), 10),
    "imagenet": Dataset(_supplied_by_user("ImageNet"), 1000),
}
