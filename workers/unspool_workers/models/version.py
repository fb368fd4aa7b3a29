"""A model's version: the same for the same weights, on any host, and cheap to work out.

Hashing a large model would take minutes, so each tensor is sampled. Training changes nearly every
value of a tensor that it touches, so even a fine-tune of a single layer shows in the samples. A
model of up to `_BUDGET` bytes is hashed whole. Paths and times play no part, and neither does the
way in which the tensors are split over files.
"""

import json
import os
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
from huggingface_hub import try_to_load_from_cache

from unspool_workers.models.base import Model

_Model = TypeVar("_Model", bound=Model)

_BUDGET = 64 << 20  # bytes that are read in all, unless that is too few for `_SAMPLES` a tensor
_SAMPLES = 3
_SMALLEST_SAMPLE = 512
_SAMPLES_OF_A_FILE = 4096  # for formats whose tensors are not located
# The first of these that a folder has are its weights. A folder often has them in several formats.
_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.gguf", "*.pt", "*.pth")


def version_of(*parts: str) -> str:
    return blake2b(json.dumps(parts).encode(), digest_size=6).hexdigest()


def with_version(
    model: _Model,
    weights: str,
    revision: str | None,
    processors: Sequence[type],
    image_options: Mapping[str, Any] | None = None,
) -> _Model:
    """Give a model the version of its weights and processors. Call it once they are loaded.

    `weights` is their path, or their name on the hub. `image_options` is --mm-processor-kwargs.
    """
    place = Path(weights)
    if not place.exists():
        config = try_to_load_from_cache(weights, "config.json", revision=revision)
        place = Path(config).parent if isinstance(config, str) else place
    # An engine can load weights that are in no local file, such as vLLM from object storage.
    digest = weights_digest(place) or f"{weights} {revision}"
    names = [f"{kind.__module__}:{kind.__qualname__}" for kind in processors]
    names += [msgspec.json.encode(image_options, order="sorted").decode()] if image_options else []
    return model.with_overrides(version=version_of(model.fingerprint, digest, *names))


def weights_digest(place: Path) -> str:
    """A digest of the weights in a folder or a file, or "" if it has none."""
    found = ([place] if place.is_file() else sorted(place.glob(each)) for each in _WEIGHTS)
    files = next(filter(None, found), [])
    regions = sorted(region for path in files for region in _regions_in(path))
    is_small = sum(size for _, _, _, size, _ in regions) <= _BUDGET
    digest = blake2b(digest_size=16)
    for name, path, start, size, samples in regions:
        digest.update(name.encode())
        length = size if is_small else max(_BUDGET // (len(regions) * samples), _SMALLEST_SAMPLE)
        with path.open("rb", buffering=0) as file:
            digest.update(_sample(file, start, size, samples, length))
    return digest.hexdigest() if regions else ""


def _regions_in(path: Path) -> list[tuple[str, Path, int, int, int]]:
    """Each part of a file to sample: its name, the file, its start, its size and its samples."""
    if path.suffix != ".safetensors":
        return [(path.name, path, 0, path.stat().st_size, _SAMPLES_OF_A_FILE)]
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return [
        (
            f"{name} {tensor['dtype']} {tensor['shape']}",
            path,
            data_start + start,
            end - start,
            _SAMPLES,
        )
        for name, tensor in header.items()
        for start, end in [tensor["data_offsets"]]
    ]


def _sample(file: IO[bytes], start: int, size: int, samples: int, length: int) -> bytes:
    """Pieces of `length` bytes, evenly spread from the region's start to its end."""
    if samples * length >= size:
        return os.pread(file.fileno(), size, start)
    offsets = (start + (size - length) * i // (samples - 1) for i in range(samples))
    return b"".join(os.pread(file.fileno(), length, offset) for offset in offsets)
