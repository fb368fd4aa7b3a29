"""One request, as the torch engine holds it."""

from array import array
from itertools import cycle, islice

from torch import Tensor

from unspool_workers.engines.base import Request, Score
from unspool_workers.engines.torch.group import ImageSpan, Row
from unspool_workers.engines.torch.scoring import scores_of
from unspool_workers.logits.interface import RowContent
from unspool_workers.models.base import ImageFile

_SCORED_TOKENS = 256  # the most to prefill at once when scoring, since each has its own logits


class RunningJob(Row):
    def __init__(self, request: Request) -> None:
        super().__init__(request.params.cache_salt, array("i", request.all_ids()))
        self.request = request
        self.output_ids = list(request.output_ids)  # the live list that processors see
        self.cached_tokens: int | None = None  # None until it first starts
        # The prompt's scores so far. None if they are not asked for, or have been reported.
        self.prompt_scores: list[Score] | None = None if request.prompt_logprobs is None else []
        self.may_reuse = self.prompt_scores is None
        self.needs_own_prefill = bool(request.prompt.images) or not self.may_reuse
        self.is_gone = False  # aborted or failed, so the next step frees it
        self.ran_out_alone = False  # the device has run out of memory with only this job on it
        shifts = request.prompt.engine_input or ()
        self.images = [
            ImageSpan(image.start, image.end, shift)
            for image, shift in zip(request.prompt.images, shifts, strict=True)
        ]
        for file, start, end in request.prompt.images:
            # The digest's words are made negative, so that no token ids can match an image.
            words = [word | -(2**31) for word in array("i", bytes.fromhex(file.digest))]
            self.ids[start:end] = array("i", islice(cycle(words), end - start))

    def content(self) -> RowContent:
        return self.request.params, self.request.prompt.ids, self.output_ids

    def next_piece(self, most: int) -> tuple[int, ImageFile | None]:
        """How many tokens to prefill next. That is a whole image, or up to `most` of text."""
        for file, start, end in self.request.prompt.images:
            if start == self.held:
                return end - start, file
            if start > self.held:
                most = min(most, start - self.held)
        return most if self.prompt_scores is None else min(most, _SCORED_TOKENS), None

    def score_piece(self, logits: Tensor) -> None:
        """`logits` are those of the piece that starts at `held`. Each is for the token after it."""
        assert self.prompt_scores is not None
        ids = self.request.prompt.ids[self.held + 1 : self.held + 1 + len(logits)]
        counts = [self.request.params.prompt_logprobs] * len(ids)
        self.prompt_scores[self.held :] = scores_of(logits, ids, counts, with_ranks=True)

    def take_prompt_scores(self) -> list[Score] | None:
        scores, self.prompt_scores, self.may_reuse = self.prompt_scores, None, True
        return scores
