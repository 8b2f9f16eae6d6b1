"""The public surface as lines of text, one for each thing that a user's program can rely on.

To freeze a release, save the output of `python tests/support/surface.py` under a new name in
tests/packaging/surface/.
"""

import argparse
import dataclasses
import importlib
import importlib.metadata
import inspect
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

from replaysvc.api.access import Access
from replaysvc.api.app import create_app
from replaysvc.api.workers import ThreadPools
from replaysvc.cli import main
from replaysvc.engine.limits import Limits
from replaysvc.engine.service import Service
from replaysvc.engine.store import open_store
from replaysvc_client._core.options import PassKeywords, SampleKeywords
from replaysvc_dreamer import __main__ as trainer
from replaysvc_dreamer import actor
from replaysvc_dreamer._config import settings
from replaysvc_dreamer._config.presets import PRESETS

MODULES = (
    "replaysvc",
    "replaysvc.ray",
    "replaysvc_client",
    "replaysvc_client.dreamerv3",
    "replaysvc_client.dreamerv3_torch",
    "replaysvc_client.gym",
    "replaysvc_client.r2dreamer",
    "replaysvc_client.sb3",
    "replaysvc_client.tdmpc2",
    "replaysvc_client.torch",
    "replaysvc_client.torchrl",
    "replaysvc_client.transitions",
    "replaysvc_dreamer.losses",
)
# Users are handed these, and never construct them.
HANDED_OUT = {"Client", "Dataset", "Shards", "Stream", "Writer"}
PROTOCOL_METHODS = {"__enter__", "__exit__", "__iter__", "__next__"}


def surface():
    ours = [name for name in os.environ if name.startswith("REPLAYSVC_")]
    with mock.patch.dict(os.environ, dict.fromkeys(ours, "")):
        return {*python_names(), *commands(), *routes_and_metrics(), *trainer_settings(), *setup()}


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            yield from members(path, value) if inspect.isclass(value) else signature(path, value)
    errors = importlib.import_module("replaysvc_client.errors")
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        if issubclass(kind, errors.ReplayError):
            yield f"error {name} has code {kind.code} and status {kind.status}"
            yield from (f"error {name} is a {base.__name__}" for base in kind.__mro__[1:])
    yield from (f"sample option {name}" for name in SampleKeywords.__annotations__)
    yield from (f"pass option {name}" for name in PassKeywords.__annotations__)


def members(path, kind):
    yield path
    if kind.__name__ not in HANDED_OUT:
        yield from signature(path, kind.__init__)
    if dataclasses.is_dataclass(kind):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(kind))
    if kind is Limits:
        return  # Its methods are the engine's own.
    for base in kind.__mro__:
        if not base.__module__.startswith("replaysvc"):
            if not base.__name__.startswith("_") and base.__module__.startswith("torch"):
                yield f"{path} is a {base.__name__}"
            continue
        for name in vars(base):
            if name in PROTOCOL_METHODS or not name.startswith("_"):
                member = getattr(kind, name)
                is_method = inspect.isfunction(member)
                yield from signature(f"{path}.{name}", member) if is_method else [f"{path}.{name}"]


def signature(path, function):
    given = inspect.signature(function).parameters.values()
    named = [
        p for p in given if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    # One line for all, so that a new required argument counts as a break too.
    yield f"{path} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, parameter in enumerate(named):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{path} takes {parameter.name} at position {place}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{path} takes {parameter.name}{default}"


def parser_of(run):
    """The parser that a command's `main` would use."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        try:
            run()
        except SystemExit:
            return parse.call_args.args[0]


def subcommands(argv):
    actions = parser_of(lambda: main(argv))._actions
    return next(action.choices for action in actions if isinstance(action.choices, dict))


def commands():
    parsers = {f"replaysvc {name}": subcommands([name])[name] for name in subcommands([])}
    parsers["python -m replaysvc_dreamer"] = parser_of(trainer.main)
    parsers["python -m replaysvc_dreamer.actor"] = parser_of(actor.main)
    for command, parser in parsers.items():
        required = [(a.option_strings or [a.dest])[0] for a in parser._actions if a.required]
        yield f"command {command} requires ({', '.join(required)})"
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                kind = "a switch" if action.nargs == 0 else f"{action.default or None!r} by default"
                yield f"command {command} {flag} is {kind}"
                yield from (f"command {command} {flag} {one}" for one in action.choices or ())


def routes_and_metrics():
    with tempfile.TemporaryDirectory() as directory:
        store = open_store(Path(directory), Limits())
        try:
            app = create_app(ThreadPools(Service(store)), Access())
            spec = app.openapi()
            (metrics,) = (m.kwargs["metrics"] for m in app.user_middleware if "metrics" in m.kwargs)
            yield from (
                f"metric {m.name}" for m in metrics.registry.collect() if "replay" in m.name
            )
        finally:
            store.close()
    for path, methods in spec["paths"].items():
        for method, about in () if path.startswith("/viewer/") else methods.items():
            route = f"route {method.upper()} {path}"
            yield route
            for parameter in about.get("parameters", ()):
                where = f"{route} {parameter['in']} {parameter['name']}"
                yield from json_keys(where, parameter["schema"], spec)
            bodies = {"body": about.get("requestBody", {}), "reply": about["responses"]["200"]}
            for side, body in bodies.items():
                for media, content in body.get("content", {}).items():
                    where = f"{route} {side}" + f" {media}" * (media != "application/json")
                    yield from json_keys(where, content.get("schema", {}), spec, side == "body")


def json_keys(where, schema, spec, is_request=False):
    if "$ref" in schema:
        schema = spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    if "type" in schema:
        yield f"{where} {schema['type']}"
    yield from (f"{where} = {value}" for value in schema.get("enum", ()))
    if is_request and "properties" in schema:
        yield f"{where} requires ({', '.join(schema.get('required', ()))})"
    for key, inner in schema.get("properties", {}).items():
        yield f"{where} .{key}"
        yield from json_keys(f"{where} .{key}", inner, spec, is_request)
    for inner in (
        *schema.get("anyOf", ()),
        schema.get("items"),
        schema.get("additionalProperties"),
    ):
        if isinstance(inner, dict):
            yield from json_keys(where, inner, spec, is_request)


def trainer_settings():
    for preset, config in PRESETS.items():
        for key, value in settings.flatten(config).items():
            yield f"setting {key} is {value!r} in preset {preset}"
    for key, field in settings.keys().items():
        choices = getattr(field.type, "__args__", ())
        yield from (f"setting {key} takes {one}" for one in choices if isinstance(one, str))


def setup():
    package = importlib.metadata.distribution("replaysvc")
    yield from (f"extra {name}" for name in package.metadata.get_all("Provides-Extra"))
    yield from (f"script {entry.name}" for entry in package.entry_points)
    for name in ("replaysvc", "replaysvc_client", "replaysvc_dreamer"):
        for path in Path(importlib.import_module(name).__file__).parent.rglob("*.py"):
            read = re.findall(r'environ\.get\("(REPLAYSVC_\w+)"', path.read_text())
            yield from (f"variable {variable}" for variable in read)


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
