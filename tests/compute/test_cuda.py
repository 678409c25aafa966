"""What only a real GPU can show. `make test-gpu` runs these."""

import pytest
import torch

import asyncrl
from asyncrl.models.attention import avoid_cudnn_attention
from tests.batches import learner_and_batches
from tests.probes import Match

pytestmark = pytest.mark.gpu

ALGORITHMS = (
    "PPO",
    "IMPALA",
    "APPO",
    "BC",
    "DQN",
    "DDPG",
    "TD3",
    "SAC",
    "REDQ",
    "TQC",
    "CrossQ",
    "XQC",
)


@pytest.fixture(autouse=True)
def gpus():
    assert torch.cuda.is_available(), "make test-gpu needs an NVIDIA GPU and a CUDA build of torch."
    return torch.cuda.device_count()


def trained(name, device, compile):
    torch.manual_seed(0)
    learner, batch_for = learner_and_batches(getattr(asyncrl, name), device)
    learner.accelerate(compile, "float32")
    for seed in range(8):
        learner.update(batch_for(seed))
    return learner


@pytest.mark.parametrize("name", ALGORITHMS)
def test_cuda_graphs_train_as_eager_does(name, noise):
    eager, compiled = (trained(name, "cuda", compile) for compile in (False, True))
    assert compiled.compile_status()[0] and compiled.replays_cuda_graphs()
    torch.testing.assert_close(compiled.get_weights(), eager.get_weights(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["BC", "DQN"])  # These draw no random numbers.
def test_a_gpu_trains_as_a_cpu_does(name):
    weights = [trained(name, device, False).get_weights() for device in ("cpu", "cuda")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_update_waits_for_the_gpu_at_most_once(name, recwarn):
    learner, batch_for = learner_and_batches(getattr(asyncrl, name), "cuda")
    learner.update(batch_for(0))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        learner.update(batch_for(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(x.message) for x in recwarn) <= 1


@pytest.mark.parametrize("precision", ["float32", "tf32", "bf16"])
@pytest.mark.parametrize("compile", [False, True])
def test_a_run_with_a_model_server_learns_on_the_last_gpu(train, gpus, compile, precision, capfd):
    settings = {"device": f"cuda:{gpus - 1}", "compile": compile, "precision": precision}
    settings |= {"inference": "server", "model": {"hidden": [128]}}
    settings |= {"algo": {"lr": 3e-3, "epochs": 4}, "stop": {"steps": 1024}}
    run = train(env=Match, launcher="local", **settings)
    assert run.summary["compiled"] == run.summary["cuda_graphs"] == compile
    assert "no CUDA graph" not in "".join(capfd.readouterr())
    assert asyncrl.evaluate(run, 20)["return_mean"] == 1


def test_a_recurrent_model_replays_a_graph():
    learner, batch_for = learner_and_batches(asyncrl.PPO, "cuda", recurrent=True)
    learner.accelerate()
    for seed in range(5):
        learner.update(batch_for(seed))
    assert learner.replays_cuda_graphs()


def test_a_step_with_no_graph_says_why(capsys):
    class Counts(asyncrl.PPO):
        def loss(self, model, batch):
            return super().loss(model, batch) / (self.updates + 1)

    learner, batch_for = learner_and_batches(Counts, "cuda")
    learner.accelerate()
    for seed in range(3):
        learner.update(batch_for(seed))
    assert learner.compile_status()[0] and not learner.replays_cuda_graphs()
    assert "has no CUDA graph because it computes with a counter" in capsys.readouterr().err


def test_replay_on_the_gpu_learns(replay_train, capsys):
    run = replay_train("dqn", env=Match, device="cuda", algo={"lr": 0.01}, stop={"steps": 400})
    assert "are on cuda:0" in capsys.readouterr().out
    assert asyncrl.evaluate(run, 20)["return_mean"] == 1


def test_two_ranks_train_over_nccl_as_one_learner_does(gpus):
    if gpus < 2:
        pytest.skip("NCCL needs two GPUs.")
    learner, batch_for = learner_and_batches(asyncrl.DQN, "cuda")
    model = learner_and_batches(asyncrl.DQN)[0].modules
    with asyncrl.LearnerGroup(asyncrl.DQN, model, learner.config, "cuda") as group:
        group.load_state_dict(learner.state_dict())
        for each in (learner, group):
            each.update(batch_for(0))
        torch.testing.assert_close(group.get_weights(), learner.get_weights(), atol=1e-3, rtol=0)


class Attention(torch.nn.Module):
    def forward(self, x, mask):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)


@pytest.mark.parametrize("masked", [False, True])
def test_a_language_models_attention_is_fused_and_is_not_cudnns(masked):
    avoid_cudnn_attention(network := Attention())
    x = torch.randn(2, 4, 37, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(37, 37, device="cuda", dtype=torch.bool).tril() if masked else None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        network(x, mask).sum().backward()
    names = " ".join(event.name for event in profile.events())
    assert "cudnn" not in names
    assert "flash_attention" in names or "efficient_attention" in names
    assert torch.backends.cuda.cudnn_sdp_enabled()
