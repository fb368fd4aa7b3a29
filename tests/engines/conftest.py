import pytest

from tests.support.real_vllm import SHARED_OPTIONS, SMALL_VLLM, VllmServe


@pytest.fixture(scope="session")
def vllm_serve(tmp_path_factory):
    log = tmp_path_factory.mktemp("vllm-serve") / "log"
    with VllmServe(log, *SHARED_OPTIONS, *SMALL_VLLM, "--enable-prompt-tokens-details") as server:
        yield server.wait()
