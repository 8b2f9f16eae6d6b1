"""What import-linter cannot see, since it looks at modules and not at the names in them."""

import ast
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parents[2]


def is_module(name):
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def test_no_module_imports_a_private_name_from_another():
    sources = [*ROOT.glob("replaysvc/**/*.py"), *ROOT.glob("clients/replaysvc_*/**/*.py")]
    imported = {
        f"{node.module}.{alias.name}"
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("replaysvc")
        for alias in node.names
        if alias.name.startswith("_")
    }
    assert len(sources) > 100
    assert [name for name in imported if not is_module(name)] == []
