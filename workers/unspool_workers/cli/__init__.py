"""The `unspool` command. Web and model libraries are imported late, so that it starts quickly."""

from itertools import chain

import click

from unspool_workers.cli.commands import (
    admin,
    batch,
    chat,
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

# The commands by who uses them. Each has the sentence that lists it, and an example for its help.
_SECTIONS = {
    "Try a model": [
        (run.run, "Answer one prompt, with nothing else running.", 'run "Name one colour."'),
        (
            servers.serve,
            "Serve a model over HTTP, all in one process.",
            f"serve {run.DEFAULT_MODEL}",
        ),
        (chat.chat, "Talk to a model that is being served.", 'chat --system "Be brief."'),
        (
            check.check,
            "Check that a model's output will be read right.",
            f"check {run.DEFAULT_MODEL}",
        ),
    ],
    "Send and read jobs": [
        (jobs.submit, "Queue a request, and print its job's id.", "submit request.json --follow"),
        (jobs.tail, "Show a job's events as they come.", "tail JOB"),
        (jobs.result, "Wait for a job, and print its result.", "result JOB"),
        (jobs.cancel, "End one job, or all that match.", "cancel --all --lane batch"),
        (
            batch.batch,
            "Answer a file of requests. It can be resumed.",
            "batch in.jsonl -o out.jsonl",
        ),
        (
            parse.parse,
            "Split raw model text into events.",
            "parse --reasoning-parser qwen3 < reply.txt",
        ),
        (schema.schema, "Print the JSON Schema of jobs and events.", "schema > unspool.json"),
    ],
    "Run a fleet": [
        (workers.generator, "Run a model on this machine's GPU or CPU.", "generator Qwen/Qwen3-8B"),
        (workers.parser, "Turn tokens into events. One must always run.", "parser"),
        (
            servers.gateway,
            "Serve the HTTP APIs and the dashboard.",
            "gateway --api-key KEY --host 0.0.0.0",
        ),
        (
            admin.config,
            "Show or change the deployment's settings.",
            "config --retention-interactive 600",
        ),
        (admin.drain, "Let a worker finish its jobs, and then exit.", "drain --model-version v1"),
        (admin.forget, "Remove a retired model's name.", "forget old-model"),
    ],
    "See what is going on": [
        (monitoring.status, "Show the queues and the workers.", "status --watch"),
        (jobs.jobs, "List jobs, newest first.", "jobs --state failed"),
        (inspect.inspect, "Show what became of one job.", "inspect JOB"),
        (groups.groups, "List or manage subscriber groups.", "groups"),
        (admin.dead, "List or retry the jobs that kept killing workers.", "dead --retry-all"),
        (monitoring.health, "Exit with 0 if this host has a live worker.", "health --role parser"),
    ],
}


class _Sections(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:9}", summary) for each, summary, _ in commands])


@click.group(
    cls=_Sections,
    context_settings={"auto_envvar_prefix": "UNSPOOL", "show_default": True},
    epilog="Every option can also be set in the environment, as UNSPOOL_<COMMAND>_<OPTION>.",
)
# Deployments often set UNSPOOL_VERSION to name a release, so it must not turn this flag on.
@click.version_option(package_name="unspool", allow_from_autoenv=False)
@common_options
def main(**common: object) -> None:
    """Serve your own LLMs, with answers that survive any crash.

    Try: unspool run "Name one colour."
    """


for command, _, example in chain(*_SECTIONS.values()):
    command.epilog = f"\b\nExample:\n  unspool {example}"
    main.add_command(command)
