"""Imports optional dependencies when a feature needs them, or says how to install them."""

import importlib.util
from types import ModuleType

from asyncrl.errors import ConfigError

_PACKAGES = {
    **dict.fromkeys(["aiohttp", "jsonschema"], "aiohttp jsonschema"),
    "ale_py": "ale-py opencv-python-headless",
    "cv2": "opencv-python-headless",
    "dm_control": "dm-control",
    **dict.fromkeys(["fastapi", "jinja2", "uvicorn"], "fastapi jinja2 uvicorn matplotlib"),
    "imageio_ffmpeg": "imageio-ffmpeg",
    "h5py": "'minari[hdf5]'",
    "minari": "'minari[hdf5]'",
    **dict.fromkeys(["matplotlib", "scipy"], "matplotlib scipy"),
    "mujoco": "mujoco imageio",
    **dict.fromkeys(["peft", "transformers"], "transformers peft"),
    "pyspiel": "open-spiel",
    **dict.fromkeys(["onnx", "onnxruntime", "onnxscript"], "onnx onnxruntime onnxscript"),
}


def require(module: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install it."""
    top = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (top, module):
            raise
        raise _missing(top, purpose) from None


def check_installed(module: str, purpose: str) -> None:
    """Raise the error of `require` for a missing module, without taking the time to import it."""
    if not importlib.util.find_spec(module):
        raise _missing(module, purpose)


def _missing(module: str, purpose: str) -> ConfigError:
    command = f"pip install {_PACKAGES.get(module, module)}"
    return ConfigError(f"{purpose} needs {module}. Install it with: {command}")
