"""The messages between the generator and the bridge, which runs in vLLM's worker processes.

The generator sends a `BridgeRequest` in a request's `extra_args`. But vLLM returns only tokens, so
the bridge answers through files in a private temporary folder. That folder holds the processors'
settings, a socket or an error for each bridge, and a subfolder for each bridged request. A report
is a file in that subfolder, named after the position of its token.

The bridge writes a report before its token is sampled, and the generator looks for it when that
token arrives. So neither side ever waits for the other. Several workers may write the same report,
which is safe because each renames a complete file into place.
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
from unspool_workers.logits.loading import ProcessorClass
from unspool_workers.runtime.errors import SetupError

FOLDER_VARIABLE = "UNSPOOL_BRIDGE_FOLDER"
BRIDGE_REQUEST_KEY = "unspool"  # its key in vLLM's `extra_args`


class BridgeRequest(msgspec.Struct, frozen=True):
    """Comes with each request that needs the bridge."""

    folder_name: str
    params: SamplingParams
    prompt_length: int  # of the job's own prompt; vLLM's also includes the published tokens
    has_native_penalties: bool  # vLLM applies the bias and the penalties, before the bridge
    needs_only_masks: bool = False  # vLLM applies every setting but the constraint


class FailureReport(msgspec.Struct, frozen=True, tag=True):
    code: FailureCode
    message: str


class OverrideReport(msgspec.Struct, frozen=True, tag=True):
    """For `explain`: a constraint forbade `leading`, the token that the model preferred.

    The report is written before vLLM samples, so it holds the probability of every token that vLLM
    may choose. The generator picks out the one that was chosen.
    """

    leading: TokenChoice
    ids: bytes  # int32
    probabilities: bytes  # float32


_decode_report = msgspec.msgpack.Decoder(FailureReport | OverrideReport).decode


def failure_token(params: SamplingParams) -> int:
    """The token that the bridge forces on a failed row, so the generator looks for a report."""
    return next(iter(params.stop_token_ids), 0)


class ReportFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put_settings(self, config: ProcessorConfig, custom: Sequence[ProcessorClass]) -> None:
        (self.folder / "settings").write_bytes(pickle.dumps((config, custom)))

    def settings(self) -> tuple[ProcessorConfig, Sequence[ProcessorClass]]:
        config, custom = pickle.loads((self.folder / "settings").read_bytes())
        return config, custom

    def own_socket(self) -> Path:
        """Where the bridge in this process listens. See preloading.py."""
        return self.folder / f"bridge-{os.getpid()}"

    def put_setup_error(self, error: SetupError) -> None:
        (self.folder / f"error-{os.getpid()}").write_bytes(str(error).encode(errors="replace"))

    def raise_setup_error(self) -> None:
        """Raise the `SetupError` of a bridge that could not start, if there is one."""
        if path := next(self.folder.glob("error-*"), None):
            raise SetupError(path.read_bytes().decode())

    def sockets(self) -> list[Path]:
        """One for each bridge that has started."""
        return list(self.folder.glob("bridge-*"))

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
        """Replace the report for this position, or remove it if `report` is None.

        A position can be written more than once, and the last write is the right one. vLLM also
        runs the processors during a prefill, and then discards the token that it samples.
        """
        path = self.folder / folder_name / str(position)
        temp_path = path.with_name(f".{os.getpid()}")
        with suppress(FileNotFoundError):  # the request has ended, or there is no report to remove
            if report is None:
                path.unlink()
            else:
                temp_path.write_bytes(msgspec.msgpack.encode(report))
                temp_path.replace(path)

    def take(self, folder_name: str, position: int) -> FailureReport | OverrideReport | None:
        path = self.folder / folder_name / str(position)
        try:
            report: FailureReport | OverrideReport = _decode_report(path.read_bytes())
        except FileNotFoundError:
            return None
        path.unlink(missing_ok=True)
        return report
