"""Lua scripts take their arguments by name."""

from importlib.resources import files

import pytest

from unspool.broker.driver.script import Script
from unspool.broker.store import scripts


def test_arguments_go_in_the_lua_files_order_and_rows_after_them():
    assert scripts.CONFIGURE.argv({"value": 5, "name": "n"}, ["row"]) == ["n", 5, "row"]


@pytest.mark.parametrize("names", [["name"], ["name", "valu"], ["name", "value", "more"]])
def test_a_missing_or_unknown_name_is_refused(names):
    with pytest.raises(TypeError, match=r"takes \['name', 'value'\]"):
        scripts.CONFIGURE.argv(dict.fromkeys(names, 1), [])


def test_every_lua_file_has_a_script_of_its_name_and_every_library_is_used():
    def sources_in(folder):
        found = (file for file in folder.iterdir() if file.name.endswith(".lua"))
        return {file.name.removesuffix(".lua"): file.read_text("utf-8") for file in found}

    folder = files("unspool.broker") / "lua"
    own = sources_in(folder)
    loaded = {
        name.lower(): each.source for name, each in vars(scripts).items() if type(each) is Script
    }
    assert loaded.keys() == own.keys()
    for name, source in own.items():
        assert loaded[name].endswith(source), name
    for name, library in sources_in(folder / "lib").items():
        assert any(library in source for source in loaded.values()), name
