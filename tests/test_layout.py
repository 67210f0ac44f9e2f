"""Rules about the code's shape that the linters cannot state."""

import ast
import graphlib
import re
from pathlib import Path

import grimp

import explorer as ex
from explorer import policies

PACKAGE = Path(ex.__file__).parent


def test_no_modules_import_each_other_in_a_circle_even_for_types():
    graph = grimp.build_graph("explorer", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_only_the_policies_ask_which_kind_a_policy_is():
    kinds = {*policies.POLICIES, *policies.WRAPPERS, "Scorer", "ScoreBasedPolicy"}
    asked = [
        (path.name, node.lineno)
        for path in PACKAGE.rglob("*.py")
        if path.parent.name not in ("policies", "serving")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        if kinds & {getattr(part, "id", None) for part in ast.walk(node.args[1])}
    ]
    assert asked == []


def test_the_core_reads_a_policys_rules_in_one_place():
    readers = {
        path.name
        for path in (PACKAGE / "core").rglob("*.py")
        if re.search(r"policy\.rules\b", path.read_text(encoding="utf-8"))
    }
    assert readers == {"spec.py"}


def test_type_checkers_see_every_public_name_where_it_lives():
    lines = ast.parse((PACKAGE / "__init__.pyi").read_text(encoding="utf-8")).body
    seen = {name.asname: line.module for line in lines[:-1] for name in line.names}
    assert seen == {name: f"explorer.{home}" for name, home in ex._MODULE_OF.items()}
