"""Every algorithm's steps would be one CUDA graph each. `make test-lowering` runs these."""

import pytest
import torch

from asyncrl.compute import compiler
from asyncrl.compute.cuda_graphs import objection_to_recording
from asyncrl.models import memory
from tests.compute.cases import CASES, train_case

pytestmark = pytest.mark.lowering
IN_CI = "ppo, schedules", "ppo, recurrent", "sac"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.oldest] * (x in IN_CI)) for x in CASES]
)
def test_each_step_is_one_partition_with_no_reason_to_skip_its_graph(name, tmp_path, monkeypatch):
    assert torch.version.cuda, "This needs a CUDA build of torch. Use make test-lowering."
    from tests.compute import h100

    found, failures = [], []

    def backend(graph, inputs, recorded):
        try:
            found.append((objection_to_recording(graph), h100.lower(graph, inputs)))
        except torch._dynamo.exc.RestartAnalysis:
            raise
        except Exception as error:  # Or the run would only go on eagerly.
            failures.append(error)
        return graph

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.setattr(compiler, "compile_graph", backend)
    monkeypatch.setattr(memory, "_is_compiled_as_a_loop", lambda state: False)  # As on a GPU.
    run = train_case(CASES[name], tmp_path / "run", compile=True)
    if failures:
        raise failures[0]
    print(f"{name} on torch {torch.__version__}: {[x for _, x in found]}")
    assert run.summary["compiled"] and len(found) >= (1 if "dataset" in str(CASES[name]) else 2)
    for objection, lowered in found:
        assert (objection, lowered.partitions, lowered.reasons_to_skip) == (None, 1, [])
        assert lowered.kernels > 0
