import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import asyncrl
from asyncrl import ActorCritic, Batch
from asyncrl.models.config import ModelConfig
from tests.probes import Counter


@pytest.mark.parametrize("cnn", ["nature", "impala"])
@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((3, 40, 50), lambda x: x),
        ((40, 50, 3), lambda x: x.permute(0, 3, 1, 2)),
        ((40, 50), lambda x: x[:, None]),
        ((2, 40, 50, 3), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
        ((2, 3, 40, 50), lambda x: x.flatten(1, 2)),
    ],
)
def test_images_of_any_layout_reach_one_shared_cnn_channels_first(shape, to_channels_first, cnn):
    model = ActorCritic(Box(0, 255, shape, np.uint8), Discrete(2), ModelConfig(cnn=cnn))
    obs = torch.randint(256, (5, *shape), dtype=torch.uint8)
    torch.testing.assert_close(model.preprocess(obs), to_channels_first(obs) / 255)
    assert (len(model.encoder.cnns), model.value_encoder) == (1, None)
    assert model(Batch(obs=obs)).value.shape == (5,)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.float16, np.float32, float])
@pytest.mark.parametrize("planes", [1, 3, 4, 17])
@pytest.mark.parametrize("rows", [slice(1), slice(None), slice(1, None, 2)])
def test_planes_keep_their_values_and_are_interleaved_in_memory(dtype, planes, rows):
    space, config = Box(0, 255, (planes, 37, 41), dtype), ModelConfig(normalize_obs=False)
    values = np.random.default_rng(0).integers(256, size=(5, *space.shape))
    obs = torch.from_numpy(values.astype(dtype))[rows]
    images = ActorCritic(space, Discrete(2), config).preprocess(obs)
    np.testing.assert_allclose(images, values[rows] / 255, rtol=1e-6)
    assert images.is_contiguous(memory_format=torch.channels_last)


def test_a_gradient_reaches_each_pixel_of_an_image():
    space, config = Box(0, 1, (4, 37, 41)), ModelConfig(normalize_obs=False)
    obs, weights = torch.rand(2, *space.shape, requires_grad=True), torch.rand(2, *space.shape)
    ActorCritic(space, Discrete(2), config).preprocess(obs).backward(weights)
    torch.testing.assert_close(obs.grad, weights)


@pytest.mark.parametrize(("normalize", "background", "dot"), [(True, 0, 5), (False, 0.4, 0.9)])
def test_normalising_takes_a_still_background_away(normalize, background, dot):
    config = ModelConfig(normalize_obs=normalize)
    preprocess = ActorCritic(Box(0, 255, (2, 40, 50), np.uint8), Discrete(2), config).preprocess
    still = torch.full((3, 4, 2, 40, 50), 102, dtype=torch.uint8)
    preprocess.update(still)
    still[0, 0, 1, 7, 9] = 230
    image = preprocess(still[0, 0])[0]
    assert (image[0, 7, 9].item(), image[1, 7, 9].item()) == pytest.approx(
        (background, dot), abs=0.03
    )


@pytest.mark.parametrize("space", [Box(0, 255, (7, 7, 3), np.uint8), Box(-9, 9, (50, 50))])
def test_small_grids_and_matrices_are_read_as_vectors(space):
    assert not ActorCritic(space, Discrete(2)).encoder.cnns


def test_a_users_network_is_trained_in_another_process_and_loaded(train):
    class Narrow(torch.nn.Linear):
        def __init__(self, space):
            super().__init__(space.shape[0], 3)

    run = train(env=Counter, model={"encoder": Narrow}, launcher="local")
    first, last = (asyncrl.load(run, x).model.encoder.network.weight for x in (0, "last"))
    assert first.shape == (3, 1)
    assert not torch.equal(first, last)
