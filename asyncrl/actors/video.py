"""Writes the video of one episode of an evaluation, through ffmpeg."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.errors import ConfigError
from asyncrl.extras import require

_FORMATS = (".mp4", ".webm", ".gif")
_MOST_FPS = 60


def check_can_write(path: Path) -> None:
    require("imageio_ffmpeg", "A video")
    if path.suffix not in _FORMATS:
        raise ConfigError(f"A video's name must end in {', '.join(_FORMATS)}, but is {path.name}.")


class Video:
    """Frames stream to ffmpeg, and the file appears once it is whole."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._partial = path, path.with_name(f".partial-{path.name}")
        self._every = int(np.ceil(fps / _MOST_FPS))
        self._fps, self._frames = fps / self._every, 0
        self._writer: Any = None

    def add(self, frame: np.ndarray) -> None:
        # The codecs need even sizes.
        frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if self._writer is None:
            self._writer = self._open(frame.shape[1], frame.shape[0])
        if self._frames % self._every == 0:
            self._writer.send(np.ascontiguousarray(frame, np.uint8))
        self._frames += 1

    def close(self, keep: bool) -> None:
        if self._writer:
            self._writer.close()
            self._partial.replace(self._path) if keep else self._partial.unlink(missing_ok=True)

    def _open(self, width: int, height: int) -> Any:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        codecs = {
            ".gif": {"codec": "gif", "pix_fmt_out": "rgb8"},
            ".webm": {"codec": "libvpx-vp9"},
            ".mp4": {"codec": "libx264"},
        }
        writer = require("imageio_ffmpeg", "A video").write_frames(
            os.fspath(self._partial),
            (width, height),
            fps=self._fps,
            macro_block_size=1,
            quality=7,
            ffmpeg_log_level="error",
            **codecs[self._path.suffix],
        )
        writer.send(None)
        return writer
