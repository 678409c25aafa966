"""`asyncrl export` writes a policy as one ONNX or `torch.export` file, which needs no asyncrl."""

import json
from pathlib import Path

import torch

from asyncrl.errors import ConfigError
from asyncrl.extras import check_installed
from asyncrl.policy import onnx
from asyncrl.policy.policy import Policy
from asyncrl.policy.tracing import Acting, trace
from asyncrl.runs.files import FORMAT, replacing

DESCRIPTION = "description.json"
USAGE = {
    ".onnx": "Run onnxruntime.InferenceSession(FILE) with these inputs, by name:",
    ".pt2": "Call torch.export.load(FILE).module() with these inputs, in order:",
}


def check_target(path: Path) -> None:
    if path.suffix not in USAGE or path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"{path} must be a .onnx or .pt2 file in a folder that exists.")
    if path.suffix == ".onnx":
        for module in ("onnx", "onnxscript", "onnxruntime"):
            check_installed(module, onnx.PURPOSE)


def export_policy(policy: Policy, path: Path) -> dict[str, object]:
    """Write the kind of file that `path` ends in. Return the description stored in the file."""
    check_target(path)
    for weight in policy.model.requires_grad_(False).parameters():
        weight.data = weight.contiguous()  # Saving warns of any other layout.
    acting = Acting(policy).eval()
    inputs, outputs = onnx.describe(acting) if path.suffix == ".onnx" else acting.describe()
    description: dict[str, object] = {"format": FORMAT, "inputs": inputs, "outputs": outputs}
    program, notes = trace(acting), {DESCRIPTION: json.dumps(description)}
    with replacing(path) as file:
        if path.suffix == ".onnx":
            file.write(onnx.convert(acting, program, notes))
        else:
            torch.export.save(program, file, extra_files=notes)
    return description
