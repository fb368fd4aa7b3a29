"""`unspool groups`: seeing and managing subscriber groups."""

from datetime import datetime

import click

from unspool.broker.client.connection import connected
from unspool.broker.client.groups import Groups
from unspool.broker.store.group_scripts import GroupId
from unspool_schemas.validation import TENANT_RULE, is_tenant_name
from unspool_workers.cli.common import async_command, json_option
from unspool_workers.cli.tables import groups_table, plain_console
from unspool_workers.runtime.escaping import json_line, one_line


@click.command()
@click.argument("group", required=False)
@click.option("--owner", metavar="TENANT", help="For groups that a tenant made at the gateway.")
@click.option("--parked", is_flag=True, help="List GROUP's parked deliveries.")
@click.option("--replay", is_flag=True, help="Deliver those again, as if they were new.")
@click.option("--job", multiple=True, help="With --replay: only this job's.")
@click.option("--rewind", is_flag=True, help="Have GROUP get every stored result again.")
@click.option("--remove", is_flag=True, help="Remove GROUP, and all that it has not acknowledged.")
@json_option
@async_command
async def groups(
    group: str | None,
    owner: str | None,
    job: tuple[str, ...],
    as_json: bool,
    redis_url: str,
    prefix: str,
    **flags: bool,
) -> None:
    """List subscriber groups, or show or change GROUP.

    For example: unspool groups indexer --parked
    """
    action, *others = [name for name, is_given in flags.items() if is_given] or [""]
    if others:
        raise click.UsageError("Give only one of --parked, --replay, --rewind and --remove.")
    if action and group is None:
        raise click.UsageError(f"Name the group: unspool groups GROUP --{action}")
    if job and action != "replay":
        raise click.UsageError("--job goes with --replay.")
    if owner is not None and not is_tenant_name(owner):
        raise click.UsageError(f"--owner must be {TENANT_RULE}.")
    async with connected(redis_url, prefix) as connection:
        known, chosen = connection.groups, GroupId(owner or "", group or "")
        if action == "parked":
            await _list_parked(known, chosen, as_json)
        elif action == "replay":
            count = await known.replay(chosen, job or None)
            click.echo(json_line({"replayed": count}) if as_json else f"Replayed {count:,}.")
        elif action == "remove":
            await known.status(chosen)  # which raises for a mistyped name
            await known.remove(chosen)
            click.echo(json_line({"removed": group}) if as_json else f"Removed {group!r}.")
        else:
            if action == "rewind":
                await known.rewind(chosen)
            found = await known.statuses(owner) if group is None else [await known.status(chosen)]
            if not found:
                click.echo("There are no groups.", err=True)
            elif as_json:
                click.echo("\n".join(map(json_line, found)))
            else:
                plain_console().print(groups_table(found))


async def _list_parked(known: Groups, group: GroupId, as_json: bool) -> None:
    count = 0
    async for each in known.parked(group):
        at = datetime.fromtimestamp(each.parked_at).isoformat(" ", "seconds")
        click.echo(json_line(each) if as_json else one_line(f"{each.job_id}  {at}  {each.reason}"))
        count += 1
    if not count:
        click.echo("Nothing is parked.", err=True)
