"""Keep the libraries from fetching or sending anything but the named model's own files."""

import importlib
import logging
import os
from importlib.util import find_spec
from typing import NoReturn


def forbid_unasked_downloads() -> None:
    # For .bin weights, Transformers would ask a service on the Hub to convert the repository.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    # A kernel from the Hub is code, which would be downloaded and run.
    os.environ["USE_HUB_KERNELS"] = "NO"
    # bitsandbytes has no such switch, and PEFT imports it wherever it is installed. When it gets no
    # kernel it uses its own, and logs advice to fetch one.
    if find_spec("kernels"):
        vars(importlib.import_module("kernels"))["get_kernel"] = _no_kernel
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def _no_kernel(name: str, *_: object, **__: object) -> NoReturn:
    raise ImportError(f"the kernel {name} is not fetched from the Hub")
