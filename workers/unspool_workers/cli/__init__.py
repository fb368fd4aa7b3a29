"""The `unspool` command. Commands import what they need when they run, so `--help` is quick."""

import click

from unspool_workers.cli import admin, jobs, parse, run, workers
from unspool_workers.cli.common import common_options


@click.group(context_settings={"auto_envvar_prefix": "UNSPOOL", "show_default": True})
@click.version_option(package_name="unspool")
@common_options
def main(**common: object) -> None:
    """Durable, resumable LLM streams on Redis.

    Try: unspool run "Name one colour."

    Every option can also be set as UNSPOOL_<COMMAND>_<OPTION>.
    """


for command in (
    run.run,
    workers.generator,
    workers.parser,
    jobs.submit,
    jobs.tail,
    jobs.result,
    jobs.cancel,
    parse.parse,
    admin.dead,
    admin.config,
):
    main.add_command(command)
