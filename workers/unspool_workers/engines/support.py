"""What an engine says that it can do, and the one check that refuses the rest.

An engine lists the settings that it supports, and not those that it lacks. So a new setting is
refused by every engine until that engine lists it, and is never silently ignored.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from unspool_schemas.job_fields import SETTINGS
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure

# The kinds of request that an engine cannot serve. Each key describes one for the error message,
# and its value tests whether a job's settings are of that kind.
Limits = Mapping[str, Callable[[SamplingParams], object]]

_DEFAULTS = {name: setting.default for name, setting in SETTINGS.items()} | {"constraint": None}
ADD_A_PROCESSOR = "Leave them out, or start the generator with --logits-processors MODULE:CLASS."


@dataclass(frozen=True, kw_only=True)
class Support:
    settings: Collection[str]  # names of a job's sampling settings, and "constraint"
    limits: Limits = field(default_factory=dict)  # unsupported values or combinations of settings
    refusal: str  # the error's message and advice, with {} in place of what was asked for
    # Why the engine has no logits processor to read `extra_args`, and what to do. It is for
    # engines that do not list that setting, whose `refusal` would give the wrong advice.
    no_processor: str | None = None

    def with_extra_args(self) -> "Support":
        """The support of the same engine once it has something that reads `extra_args`."""
        return replace(self, settings={*self.settings, "extra_args"})

    def with_limits(self, limits: Limits) -> "Support":
        return replace(self, limits={**self.limits, **limits})

    def check(self, params: SamplingParams) -> None:
        """Raise `JobFailure` if the job asks for something that the engine would not apply."""
        for name, default in _DEFAULTS.items():
            if name not in self.settings and getattr(params, name) != default:
                raise self._failure_for_setting(name)
        for words, is_asked_for in self.limits.items():
            if is_asked_for(params):
                raise self._failure(words)

    def _failure_for_setting(self, name: str) -> JobFailure:
        if name == "extra_args" and self.no_processor:
            cause = "The job has `extra_args`, but this generator has no logits processor to read"
            return JobFailure("invalid_request", f"{cause} them. {self.no_processor}")
        return self._failure(f"`{name}`")

    def _failure(self, words: str) -> JobFailure:
        return JobFailure("invalid_request", self.refusal.format(words))
