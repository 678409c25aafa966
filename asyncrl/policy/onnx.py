"""Converts a traced policy to ONNX for export.py, and checks that the file acts as the policy
does."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from asyncrl.data import Nest, leaves
from asyncrl.errors import ConfigError
from asyncrl.extras import require
from asyncrl.policy.tracing import Acting, first_line

PURPOSE = "An ONNX file"
_OPSET = 18
"""The oldest version that torch writes directly, so that the most runtimes can read the file."""


def describe(acting: Acting) -> tuple[dict[str, str], dict[str, str]]:
    """Describe the inputs and outputs by flat names, which ONNX needs to be all different."""
    inputs, outputs = acting.describe()
    if "state" in outputs:
        outputs["next_state"] = outputs.pop("state")
        inputs["state"] += " next_state"
    return _by_name(inputs), _by_name(outputs)


def convert(acting: Acting, program: torch.export.ExportedProgram, notes: dict[str, str]) -> bytes:
    """Return the content of the ONNX file, with the weights, and with `notes` as its metadata."""
    inputs, outputs = map(list, describe(acting))
    passes = require("onnxscript.ir.passes.common", PURPOSE)
    # Such as log-probabilities, whose nll_loss torch converts with the wrong shape.
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    try:
        with _quietly():
            converted: Any = torch.onnx.export(
                program,
                input_names=inputs,
                output_names=outputs,
                opset_version=_OPSET,
                verbose=False,
            )
        # Each node has a traceback, with the paths of this machine.
        passes.ClearMetadataAndDocStringPass()(converted.model)
        converted.model.metadata_props.update(notes)
        proto = converted.model_proto
        for value in (*proto.graph.input, *proto.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        content = proto.SerializeToString()
        _check(acting, content)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ConfigError(
            f"{type(acting.model).__name__}.act cannot be exported to ONNX: {first_line(cause)}\n"
            "Change that part of the model, export it as a .pt2 file, or use asyncrl.load."
        ) from error
    return content


def _check(acting: Acting, content: bytes) -> None:
    """Compare the file's outputs with the policy's, at batch sizes other than the traced one."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = require("onnxruntime", PURPOSE)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    for rows in (1, 16):
        inputs = acting.examples(rows)
        results = session.run(None, {name: x.numpy() for name, x in _by_name(inputs).items()})
        with torch.no_grad():
            expected = [x.numpy() for _, x in leaves(acting(*inputs.values()))]
        for output, found, wanted in zip(session.get_outputs(), results, expected, strict=True):
            # Rounding may decide a near tie between two choices the other way.
            if found.shape != wanted.shape or _rows_that_differ(found, wanted) > 1:
                raise ValueError(
                    f"the file's {output.name} differs from the policy's. A deterministic act must "
                    "depend only on its inputs and weights."
                )


def _rows_that_differ(found: np.ndarray, wanted: np.ndarray) -> int:
    margin = 1e-3 * max(1.0, np.abs(wanted).max()) if wanted.dtype.kind == "f" else 0
    same = np.isclose(found, wanted, rtol=0, atol=margin, equal_nan=True)
    return int((~same.reshape(len(same), -1).all(1)).sum())


def _by_name(nest: Nest) -> dict[str, Nest]:
    """Flatten a nest into its leaves, with names such as `obs.image` and `action.0`."""
    named: dict[str, Nest] = {}
    for key, child in nest.items() if isinstance(nest, dict) else enumerate(nest):
        found = {str(key): child}
        if isinstance(child, dict | tuple):
            found = {f"{key}.{name}": x for name, x in _by_name(child).items()}
        for name in found.keys() & named.keys():
            raise ConfigError(
                f"Two parts of a Dict space would both be called {name} in an ONNX file. "
                "Rename a key, or export a .pt2 file."
            )
        named |= found
    return named


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's warnings about torchvision and about torch's own old names."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
