"""Optional dependencies."""

import importlib
from typing import Any

from asyncrl.errors import ConfigError

_PACKAGES = {
    "ale_py": "ale-py opencv-python-headless",
    "cv2": "opencv-python-headless",
    "dm_control": "dm-control",
    "imageio_ffmpeg": "imageio-ffmpeg",
    "h5py": "'minari[hdf5]'",
    "minari": "'minari[hdf5]'",
    "mujoco": "mujoco imageio",
}


def require(module: str, purpose: str) -> Any:
    """Import `module`, or say how to install it."""
    top = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (top, module):
            raise
        raise ConfigError(
            f"{purpose} needs {top}. Install it with: pip install {_PACKAGES.get(top, top)}"
        ) from None
