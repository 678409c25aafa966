import imageio_ffmpeg
import numpy as np
import pytest

import asyncrl
from tests.probes import Counter


def frames(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(x, np.uint8).reshape(height, width, 3) for x in reader])


class Glowing(Counter):
    def __init__(self, render_mode=None):
        super().__init__(length=5)
        self.render_mode = render_mode

    def render(self):
        return np.full((33, 47, 3), 40 * self.t, np.uint8) if self.render_mode else None


def test_periodic_evaluations_film_their_first_episode(train):
    run = train(env=Glowing, eval={"every": 64, "episodes": 9, "video": True}, launcher="local")
    film = frames(run.dir / "videos/step-000000128.mp4")
    assert film.mean((1, 2, 3)) == pytest.approx([0, 40, 80, 120, 160, 200], abs=4)


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({"id": "CartPole-v1"}, "a b.gif"),
        ({"id": "CartPole-v1", "backend": "vector"}, "-a.webm"),
        ({"id": "Pong-v5", "backend": "envpool", "max_steps": 40}, "a.mp4"),
        ({"id": "cheetah-run", "backend": "dm_control", "max_steps": 20}, "new/a.mp4"),
    ],
)
@pytest.mark.slow
def test_eval_writes_a_video_that_moves(train, shell, tmp_path, env, name):
    shell(
        "asyncrl", "eval", train(env=env, stop={"steps": 1}).dir, "--episodes=2", f"--video={name}"
    )
    film = frames(tmp_path / name)
    assert len(film) > 5
    assert np.abs(film[-1] - film[0].astype(int)).max() > 50


def test_an_env_that_cannot_draw_is_refused_before_training(train, tmp_path):
    with pytest.raises(asyncrl.ConfigError, match="render"):
        train(env=Counter, eval={"every": 64, "video": True})
    assert not list(tmp_path.iterdir())
