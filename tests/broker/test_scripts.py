"""Lua scripts take their arguments by name."""

from importlib.resources import files
from pathlib import Path

import pytest

from unspool.broker.driver.script import Script
from unspool.broker.store import (
    blobs,
    deployment_scripts,
    group_scripts,
    job_scripts,
    questions,
    upgrade,
    worker_scripts,
)

LUA = Path(str(files("unspool.broker") / "lua"))


def test_arguments_go_in_the_lua_files_order_and_rows_after_them():
    assert deployment_scripts.CONFIGURE.argv({"value": 5, "name": "n"}, ["row"]) == ["n", 5, "row"]


@pytest.mark.parametrize("names", [["name"], ["name", "valu"], ["name", "value", "more"]])
def test_a_missing_or_unknown_name_is_refused(names):
    with pytest.raises(TypeError, match=r"takes \['name', 'value'\]"):
        deployment_scripts.CONFIGURE.argv(dict.fromkeys(names, 1), [])


def test_every_lua_file_is_part_of_a_script():
    loaded = [
        each.source
        for module in (
            deployment_scripts,
            job_scripts,
            worker_scripts,
            group_scripts,
            upgrade,
            blobs,
            questions,
        )
        for each in vars(module).values()
        if type(each) is Script
    ]
    sources = {file: file.read_text("utf-8") for file in LUA.rglob("*.lua")}
    assert len(sources) > len(loaded) > 20
    for file, text in sources.items():
        assert any(text in source for source in loaded), file
