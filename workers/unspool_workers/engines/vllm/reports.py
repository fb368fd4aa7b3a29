"""What passes between the generator and the bridge, which runs in vLLM's workers.

vLLM carries nothing back but tokens, so the bridge leaves reports in a private folder. A report is
written before its token is sampled, and looked for when that token arrives: neither side ever waits
for the other, and several workers can write the same one.
"""

import os
import pickle
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from unspool_schemas import TokenChoice
from unspool_schemas.events import FailureCode
from unspool_workers.logits import ProcessorConfig, SamplingParams
from unspool_workers.logits.chain import ProcessorClass

FOLDER_VARIABLE = "UNSPOOL_BRIDGE_FOLDER"
BRIDGE_REQUEST_KEY = "unspool"  # its key in vLLM's `extra_args`


class BridgeRequest(msgspec.Struct, frozen=True):
    """Comes with each request that needs the bridge."""

    folder_name: str
    params: SamplingParams
    prompt_length: int  # vLLM's prompt goes on with the published tokens
    has_native_penalties: bool  # vLLM applies the bias and the penalties, before the bridge


class FailureReport(msgspec.Struct, frozen=True, tag=True):
    code: FailureCode
    message: str


class OverrideReport(msgspec.Struct, frozen=True, tag=True):
    """vLLM has yet to sample, so this holds the probability of every token that it may choose."""

    leading: TokenChoice
    ids: bytes  # int32
    probabilities: bytes  # float32


_decode_report = msgspec.msgpack.Decoder(FailureReport | OverrideReport).decode


def failure_token(params: SamplingParams) -> int:
    """What the bridge forces on a row that failed."""
    return next(iter(params.stop_token_ids), 0)


class ReportFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put_settings(self, config: ProcessorConfig, custom: Sequence[ProcessorClass]) -> None:
        (self.folder / "settings").write_bytes(pickle.dumps((config, custom)))

    def settings(self) -> tuple[ProcessorConfig, Sequence[ProcessorClass]]:
        config, custom = pickle.loads((self.folder / "settings").read_bytes())
        return config, custom

    def sign_in(self) -> None:
        (self.folder / f"bridge-{os.getpid()}").touch()

    def count_bridges(self) -> int:
        return len(list(self.folder.glob("bridge-*")))

    @contextmanager
    def request_folder(self) -> Iterator[str]:
        folder_name = secrets.token_hex(8)
        (self.folder / folder_name).mkdir(mode=0o700, parents=True)
        try:
            yield folder_name
        finally:
            shutil.rmtree(self.folder / folder_name, ignore_errors=True)

    def put(
        self, folder_name: str, position: int, report: FailureReport | OverrideReport | None
    ) -> None:
        """The last word counts: vLLM also asks during a prefill, and discards what it samples."""
        path, draft = (
            self.folder / folder_name / str(position),
            self.folder / folder_name / f".{os.getpid()}",
        )
        with suppress(FileNotFoundError):  # the request has ended
            if report is None:
                path.unlink()
            else:
                draft.write_bytes(msgspec.msgpack.encode(report))
                draft.replace(path)

    def take(self, folder_name: str, position: int) -> FailureReport | OverrideReport | None:
        path = self.folder / folder_name / str(position)
        try:
            report: FailureReport | OverrideReport = _decode_report(path.read_bytes())
        except FileNotFoundError:
            return None
        path.unlink(missing_ok=True)
        return report
