"""What an engine says that it can do, and the one check that refuses the rest.

An engine lists the settings that it supports, and not those that it lacks. So a new setting is
refused by every engine until that engine lists it, and is never silently ignored.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from unspool_schemas.job_fields import SETTINGS
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure

# The kinds of request that an engine cannot serve. Each key describes one for the error message,
# and its value tests whether a job's settings are of that kind.
Limits = Mapping[str, Callable[[SamplingParams], object]]

_DEFAULTS = {name: setting.default for name, setting in SETTINGS.items()} | {"constraint": None}


@dataclass(frozen=True, kw_only=True)
class Support:
    settings: Collection[str]  # names of a job's sampling settings, and "constraint"
    limits: Limits = field(default_factory=dict)  # unsupported values or combinations of settings
    refusal: str  # the error's message and advice, with {} in place of what was asked for

    def check(self, params: SamplingParams) -> None:
        """Raise `JobFailure` if the job asks for something that the engine would not apply."""
        for name, default in _DEFAULTS.items():
            if name not in self.settings and getattr(params, name) != default:
                raise self._failure(f"`{name}`")
        for words, is_asked_for in self.limits.items():
            if is_asked_for(params):
                raise self._failure(words)

    def _failure(self, words: str) -> JobFailure:
        return JobFailure("invalid_request", self.refusal.format(words))
