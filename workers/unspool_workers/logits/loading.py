"""Finding and making the operator's processors, and saying what is wrong with one."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from inspect import isabstract
from traceback import walk_tb

import torch

from unspool.parsing.plugins import origin_of
from unspool_workers.logits.config import ProcessorConfig
from unspool_workers.logits.interface import LogitsProcessor
from unspool_workers.runtime.errors import SetupError

ENTRY_POINTS = "unspool.logits_processors"
ProcessorClass = type[LogitsProcessor]

_CHANGE_IMPORTS = "Change its imports from vllm to unspool_workers.logits"


def load_processors(names: Sequence[str]) -> list[ProcessorClass]:
    """The operator's processors: those installed as entry points, then those named."""
    installed: dict[str, EntryPoint] = {}
    for point in entry_points(group=ENTRY_POINTS):
        if other := installed.get(point.name):
            raise _bad(point, f"has the same name as {origin_of(other)}", "Rename one of them")
        installed[point.name] = point
    sources: list[EntryPoint | str] = [*installed.values(), *names]
    return list(dict.fromkeys(map(_load, sources)))


def check_importable(kind: ProcessorClass) -> None:
    """Raise `SetupError` unless another process can find this class by its own name."""
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        cure = "Define the class at the top level of a module"
        raise _bad(_source_of(kind), "cannot be imported by vLLM's workers", cure) from None


def new_processor(
    kind: ProcessorClass, config: ProcessorConfig, device: torch.device
) -> LogitsProcessor:
    return kind(config, device, device.type == "cuda")


def first_instance(
    kind: ProcessorClass, config: ProcessorConfig, device: torch.device
) -> LogitsProcessor:
    """Make a processor as its engine starts. Raises `SetupError`."""
    try:
        processor = new_processor(kind, config, device)
        processor.is_argmax_invariant()
    except (Exception, SystemExit) as error:
        problem = f"failed to start: {_cause(error, kind.__module__)}"
        cure = "Correct it (it is made with the arguments `config, device, is_pin_memory`)"
        raise _bad(_source_of(kind), problem, cure) from None
    return processor


def _load(source: EntryPoint | str) -> ProcessorClass:
    try:
        point = EntryPoint(source, source, ENTRY_POINTS) if isinstance(source, str) else source
        found = point.load()
    except (Exception, SystemExit) as error:
        cure = "Give it as module:Class, with the module and what it imports installed"
        if isinstance(error, ImportError) and _is_vllms(error.name or ""):
            cure = _CHANGE_IMPORTS
        elif isinstance(source, str):
            cure += " or on PYTHONPATH"
        raise _bad(source, f"cannot be loaded: {error!r}", cure) from None
    if not (isinstance(found, type) and issubclass(found, LogitsProcessor)):
        cure = "Name a class that derives from it"
        if isinstance(found, type) and any(_is_vllms(base.__module__) for base in found.__mro__):
            cure = _CHANGE_IMPORTS
        raise _bad(source, "is not a subclass of unspool_workers.logits.LogitsProcessor", cure)
    if isabstract(found):
        missing = " and ".join(f"`{name}`" for name in sorted(found.__abstractmethods__))
        raise _bad(source, "is abstract", f"Define {missing}")
    return found


def _is_vllms(module: str) -> bool:
    return module.partition(".")[0] == "vllm"


def _source_of(kind: ProcessorClass) -> EntryPoint | str:
    for point in entry_points(group=ENTRY_POINTS):
        with suppress(Exception):
            if point.load() is kind:
                return point
    return f"{kind.__module__}:{kind.__qualname__}"


def _cause(error: BaseException, module: str) -> str:
    """The error, and in place of a traceback the last line of `module` that led to it."""
    lines = [
        n for frame, n in walk_tb(error.__traceback__) if frame.f_globals.get("__name__") == module
    ]
    place = f" (line {lines[-1]} of {module})" if lines else ""
    return f"{type(error).__name__}: {error}{place}"


def _bad(source: EntryPoint | str, problem: str, cure: str) -> SetupError:
    if isinstance(source, str):
        origin, way_out = f"`{source}`", "take it out of --logits-processors"
    else:
        origin, way_out = origin_of(source), "uninstall the package"
    return SetupError(f"The logits processor {origin} {problem}. {cure}, or {way_out}.")
