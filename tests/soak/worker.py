"""The `unspool` command, with an echo engine whose text shows its version: `v2` writes B for b."""

import sys

from msgspec.structs import replace

from unspool_workers.cli import main
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.models.base import Prompt


def run():
    add = EchoEngine.add

    async def add_in_capitals(engine, request):
        await add(engine, replace(request, prompt=Prompt(request.prompt.ids.replace(b"b", b"B"))))

    if "v2" in sys.argv:
        EchoEngine.add = add_in_capitals
    main()


if __name__ == "__main__":
    run()
