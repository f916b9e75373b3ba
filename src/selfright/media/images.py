"""Takes a request's images and videos: checks and resizes them, and lays them out in the prompt."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Protocol

from selfright.media.image_request import ImageRequest, Video
from selfright.media.pictures import decoded, open_picture
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import RequestError
from selfright.protocol.image_geometry import AreaGeometry, ImageGeometry, Size, Tile, VideoGeometry
from selfright.protocol.messages import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_IMAGES_IN_A_VIDEO = 16  # its frames together may have the pixels of this many
_FETCH_SECONDS = 120  # for all of a request's images and frames


class Speller(Protocol):
    """The part of a tokenizer that the marks around an image need."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def token_text(self, token_id: int) -> str: ...


class ImageInputs:
    """For one request."""

    def __init__(
        self, config: EngineConfig, geometry: ImageGeometry | None, tokenizer: Speller | None = None
    ) -> None:
        self._config = config
        self._geometry = geometry
        self._tokenizer = tokenizer
        self._fetch_seconds = 0.0

    def attach(
        self,
        token_ids: list[int],
        sources: Sequence[object],
        max_model_len: int,
        max_pixels: int | None = None,
    ) -> tuple[list[int], list[Image]]:
        """The prompt, with each placeholder replaced by its image's tokens and their marks.

        A source is a Video, or what `open_picture` takes, alone or in an ImageRequest. This blocks,
        to fetch and decode them.
        """
        if not sources:
            return token_ids, []
        videos = [source for source in sources if isinstance(source, Video)]
        pictures = [source for source in sources if not isinstance(source, Video)]
        geometry = self._admit(len(pictures), len(videos)).within(max_pixels)
        placed = dict(_placed(token_ids, geometry.placeholder, pictures, "image"))
        if videos:
            placed |= _placed(token_ids, _video_geometry(geometry)[1].placeholder, videos, "video")
        prompt = _Prompt(geometry, self._tokenizer, max_model_len)
        done = 0
        for place, (kind, number, source) in sorted(placed.items()):
            # Each tile of a video gets its own marks, in place of the template's one pair.
            marks = _video_geometry(geometry)[1].marks if isinstance(source, Video) else None
            margin = place > done and tuple(token_ids[place - 1 : place + 2 : 2]) == marks
            prompt.add_given(token_ids[done : place - margin])
            done = place + 1 + margin
            prompt.to_come = len(token_ids) - done
            try:
                if isinstance(source, Video):
                    self._add_video(prompt, source, geometry)
                else:
                    self._add_picture(prompt, source, geometry)
            except RequestError as error:
                raise RequestError(f"{kind.title()} {number}: {error}.", kind, error.code) from None
        prompt.add_given(token_ids[done:])
        return prompt.tokens, prompt.images

    def _admit(self, images: int, videos: int) -> ImageGeometry:
        if self._geometry is None:
            how = "with --language-model-only" if self._config.language_model_only else "on text"
            raise RequestError(f"This model takes no images: it runs {how}.", "image")
        for kind, count, limit in (
            ("image", images, self._config.max_images_per_prompt),
            ("video", videos, self._config.max_videos_per_prompt),
        ):
            if count > limit:
                raise RequestError(
                    f"The request has {count} {kind}s, and the limit is {limit} "
                    "(--limit-mm-per-prompt).",
                    kind,
                )
        return self._geometry

    def _open(self, source: object) -> Picture:
        """Each download has a deadline, but a video makes hundreds of them."""
        if self._fetch_seconds > _FETCH_SECONDS:
            raise RequestError(f"the images before it took over {_FETCH_SECONDS} s to fetch")
        started = time.monotonic()
        picture = open_picture(source, self._config)
        self._fetch_seconds += time.monotonic() - started
        return picture

    def _add_picture(self, prompt: _Prompt, source: object, geometry: ImageGeometry) -> None:
        """Whatever can be refused from the header is refused before any pixel is decoded."""
        if isinstance(source, ImageRequest):
            source, geometry = source.source, geometry.within(source.max_pixels)
        picture = self._open(source)
        parts = geometry.layout(picture.height, picture.width).parts
        prompt.check_room([part.size for part in parts if isinstance(part, Tile)])
        picture = decoded(picture, source)
        layout = geometry.layout(picture.height, picture.width)  # it may have been turned
        for size in layout.sizes:
            picture = picture.resize(size[::-1], geometry.resample)
        for is_text, run in groupby(layout.parts, lambda part: isinstance(part, str)):
            for part in ["".join(map(str, run))] if is_text else run:
                if isinstance(part, Tile):
                    prompt.add_tile(part, geometry.token, _pixels(picture, part, geometry.resample))
                else:
                    prompt.add_mark(part)

    def _add_video(self, prompt: _Prompt, video: Video, of_images: ImageGeometry) -> None:
        geometry, rules = _video_geometry(of_images.within(video.max_pixels))
        count, tile = len(video.frames), None
        for first in range(0, count, rules.frames):
            indices = [min(at, count - 1) for at in range(first, first + rules.frames)]
            frames = [self._frame(video, at) for at in indices]
            if tile is None:
                tile = Tile(geometry.fit_frames(rules, count, frames[0].height, frames[0].width))
                prompt.check_room([tile.size] * math.ceil(count / rules.frames))
            pixels = b"".join(_pixels(frame, tile, geometry.resample) for frame in frames)
            start, end = video.times[indices[0]], video.times[indices[-1]]
            if rules.marks:
                prompt.add_mark(f"<{(start + end) / 2:.1f} seconds>")
                prompt.add_mark(rules.marks[0])
                prompt.add_tile(tile, rules.placeholder, pixels)
                prompt.add_mark(rules.marks[1])
            else:
                prompt.add_tile(tile, rules.placeholder, pixels, start - video.times[0])

    def _frame(self, video: Video, index: int) -> Picture:
        source = video.frames[index]
        try:
            picture = self._open(source)
            most = _IMAGES_IN_A_VIDEO * self._config.max_image_pixels // len(video.frames)
            if picture.width * picture.height > most:
                raise RequestError(
                    f"it has {picture.width} x {picture.height} pixels, and each of "
                    f"{len(video.frames)} frames may have {most:,} (--max-image-pixels)"
                )
            return decoded(picture, source)
        except RequestError as error:
            raise RequestError(f"in frame {index + 1}, {error}") from None


class _Prompt:
    """A prompt as it is laid out. Line breaks that meet at a mark's edge become one text."""

    def __init__(self, geometry: ImageGeometry, tokenizer: Speller | None, context: int) -> None:
        self.tokens: list[int] = []
        self.images: list[Image] = []
        self.to_come = 0  # of the given tokens
        self._geometry = geometry
        self._tokenizer = tokenizer
        self._context = context
        self._ends_in_break = False  # and it is a mark's

    def check_room(self, tiles: list[Size]) -> None:
        count = sum(math.prod(self._geometry.grid(*size)) for size in tiles)
        if (total := len(self.tokens) + count + self.to_come) > self._context:
            raise RequestError(
                f"it takes {count} tokens, which brings the prompt to {total}, and the model's "
                f'context is {self._context}. Send a smaller image, or set its detail to "low"',
                code="context_length_exceeded",
            )

    def add_given(self, tokens: list[int]) -> None:
        if tokens and self._ends_in_break and (breaks := self._line_breaks(tokens[0])):
            self.add_mark(breaks)
            tokens = tokens[1:]
        self.tokens += tokens
        self._ends_in_break = False

    def add_mark(self, mark: str | int) -> None:
        self._ends_in_break = isinstance(mark, str) and mark.endswith("\n")
        if isinstance(mark, int):
            self.tokens.append(mark)
            return
        if mark.startswith("\n") and self.tokens and (breaks := self._line_breaks(self.tokens[-1])):
            self.tokens.pop()
            mark = breaks + mark
        self.tokens += self._speller.encode(mark, add_special_tokens=False)

    def add_tile(self, tile: Tile, token: int, pixels: bytes, seconds: float = 0.0) -> None:
        start, (rows, columns) = len(self.tokens), self._geometry.grid(*tile.size)
        for row in range(rows):
            if row and tile.row_end:
                self.add_mark(tile.row_end)
            self.tokens += [token] * columns
        digest = hashlib.sha256(f"{tile.size} {seconds}:".encode() + pixels).digest()
        length, whole = len(self.tokens) - start, self._geometry.whole
        self.images.append(Image(start, length, *tile.size, pixels, digest, whole, seconds))

    def _line_breaks(self, token: int) -> str:
        text = self._speller.token_text(token)
        return "" if text.strip("\n") else text

    @property
    def _speller(self) -> Speller:
        if self._tokenizer is None:
            raise RequestError("its marks need a tokenizer, but --skip-tokenizer-init is set")
        return self._tokenizer


def _placed(
    token_ids: list[int], placeholder: int, sources: Sequence[object], kind: str
) -> Iterator[tuple[int, tuple[str, int, object]]]:
    places = [at for at, token in enumerate(token_ids) if token == placeholder]
    if len(places) != len(sources):
        raise RequestError(
            f"The request has {len(sources)} {kind}(s), but its prompt has {len(places)} {kind} "
            f"placeholder(s) (token {placeholder}). Each {kind} needs exactly one.",
            kind,
        )
    for number, (place, source) in enumerate(zip(places, sources, strict=True), start=1):
        yield place, (kind, number, source)


def _video_geometry(geometry: ImageGeometry) -> tuple[AreaGeometry, VideoGeometry]:
    if not (isinstance(geometry, AreaGeometry) and geometry.video):
        raise RequestError("This model takes no video. Send its frames as images.", "video")
    return geometry, geometry.video


def _pixels(picture: Picture, tile: Tile, resample: int) -> bytes:
    height, width = tile.size
    if tile.corner is None:
        return picture.resize((width, height), resample).tobytes()
    top, left = tile.corner
    return picture.crop((left, top, left + width, top + height)).tobytes()
