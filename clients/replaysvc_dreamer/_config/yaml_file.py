"""Settings from YAML.

The file is read as a tree of text and never constructed. That keeps line numbers and duplicate
keys, and avoids YAML 1.1's guesses, by which `1e-4` is a string and `010` is eight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from replaysvc_client import InvalidInput
from replaysvc_core.errors import cause_of
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.settings import Settings

_OPTIONS = "env.options"
_MAX_OPTION_DEPTH = 4
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


def read_file(path: Path) -> Settings:
    """Raises `InvalidInput`, naming the line, for anything but known settings with good values."""
    # As bytes, so that a byte order mark picks the encoding.
    with path.open("rb") as file, _reading(str(path)):
        root = yaml.compose(file, yaml.BaseLoader)
        return {} if root is None or _is_blank(root) else _section(root, "")


def read_assignment(text: str) -> Settings:
    """The setting in `KEY=VALUE`."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InvalidInput(f"expected KEY=VALUE, got {text!r}")
    if key != _OPTIONS:
        return {key: settings.parse(key, value)}
    with _reading(key):
        node = yaml.compose(value, yaml.BaseLoader)
        return {key: {}} if node is None else _setting(key, node)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InvalidInput(f"{source}{line}: {problem}") from None
    except yaml.YAMLError as error:
        raise InvalidInput(f"{source} is not UTF-8 text: {cause_of(error)}") from None
    except RecursionError:
        raise InvalidInput(f"{source} is nested too deeply") from None


def _error_at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _is_blank(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.value


def _entries(node: yaml.Node, what: str) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise _error_at(node, f"{what} must hold lines of the form `key: value`")
    seen = set()
    for name, value in node.value:
        if not isinstance(name, yaml.ScalarNode):
            raise _error_at(name, "a key must be plain text")
        if name.value in seen:
            raise _error_at(name, f"{name.value!r} is given twice")
        seen.add(name.value)
        yield name, value


def _section(node: yaml.Node, prefix: str) -> Settings:
    inherited: Settings = {}
    gathered: Settings = {}
    for name, value in _entries(node, prefix[:-1] or "the file"):
        key = prefix + name.value
        if name.value == "<<":
            inherited = _section(value, prefix)
            continue
        if settings.is_section(key):
            found = {} if _is_blank(value) else _section(value, f"{key}.")
        else:
            try:
                found = _setting(key, value)
            except InvalidInput as error:
                raise _error_at(name, str(error)) from None
        # `a.b: 1` and `a: {b: 2}` are one key.
        if twice := gathered.keys() & found.keys():
            raise _error_at(name, f"{min(twice)!r} is given twice")
        gathered |= found
    return inherited | gathered


def _setting(key: str, node: yaml.Node) -> Settings:
    settings.require_known(key)
    if key == _OPTIONS:
        entries = () if _is_blank(node) else _entries(node, key)
        return {key: {name.value: _untyped(value, 1) for name, value in entries}}
    if not isinstance(node, yaml.ScalarNode):
        raise InvalidInput(f"{key}: expected a single value, got a list or a mapping")
    return {key: settings.parse(key, node.value)}


def _untyped(node: yaml.Node, depth: int) -> Any:
    """An environment's option, whose type only its spelling can tell."""
    if depth > _MAX_OPTION_DEPTH:
        raise _error_at(node, f"{_OPTIONS} is nested too deeply")
    if isinstance(node, yaml.SequenceNode):
        return [_untyped(item, depth + 1) for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        return {name.value: _untyped(value, depth + 1) for name, value in _entries(node, _OPTIONS)}
    text: str = node.value
    if node.style:
        return text
    if (value := settings.number(text)) is not None:
        return float(value) if set(text) & set(".eE") else int(value)
    return _WORDS.get(text.lower(), text)
