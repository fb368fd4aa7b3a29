"""The `unspool` command. Web and model libraries are imported late, so that it starts quickly."""

import click

from unspool_workers.cli.commands import (
    admin,
    batch,
    check,
    groups,
    inspect,
    jobs,
    monitoring,
    parse,
    run,
    schema,
    servers,
    workers,
)
from unspool_workers.cli.common import common_options


@click.group(context_settings={"auto_envvar_prefix": "UNSPOOL", "show_default": True})
# Deployments often set UNSPOOL_VERSION to name a release, so it must not turn this flag on.
@click.version_option(package_name="unspool", allow_from_autoenv=False)
@common_options
def main(**common: object) -> None:
    """Durable, resumable LLM streams on Redis.

    Try: unspool run "Name one colour."

    Every option can also be set as UNSPOOL_<COMMAND>_<OPTION>.
    """


for command in (
    run.run,
    servers.serve,
    workers.generator,
    workers.parser,
    servers.gateway,
    jobs.submit,
    jobs.tail,
    jobs.result,
    jobs.cancel,
    jobs.jobs,
    inspect.inspect,
    groups.groups,
    batch.batch,
    parse.parse,
    check.check,
    schema.schema,
    monitoring.status,
    monitoring.health,
    admin.dead,
    admin.config,
    admin.forget,
    admin.drain,
):
    main.add_command(command)
