"""What `help`, an editor and the HTTP API's description show of the public calls."""

import inspect
import json
import pydoc
import re
import urllib.request

import pytest

import replaysvc_client
from replaysvc_client import Dataset
from replaysvc_client.torch import BatchStream, Normalizer, Windows
from replaysvc_core.options import DEFAULTS, SampleKeywords

# Only transitions can give a goal.
OPTIONS = DEFAULTS.keys() - {"batch_size", "length", "goal"}
PUBLIC = [
    BatchStream,
    Normalizer,
    Windows,
    *(vars(replaysvc_client)[n] for n in replaysvc_client.__all__),
]


def test_the_typed_options_are_those_that_are_checked():
    assert SampleKeywords.__annotations__.keys() == OPTIONS


@pytest.mark.parametrize("method", [Dataset.sample, Dataset.stream])
def test_help_shows_every_option_with_its_type(method):
    text = pydoc.render_doc(method, renderer=pydoc.plaintext)
    assert all(re.search(rf"\b{name}: [^=]+ = ", text) for name in OPTIONS)


def test_sample_explains_each_of_its_arguments():
    explained = re.findall(r"^ {4}([a-z_]+): ", inspect.getdoc(Dataset.sample), re.M)
    assert sorted(["self", *explained]) == sorted(inspect.signature(Dataset.sample).parameters)


def test_the_http_api_describes_every_option(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.url}/openapi.json") as reply:
        paths = json.load(reply)["paths"]
    (body,) = [
        path["post"]["requestBody"] for url, path in paths.items() if url.endswith("/sample")
    ]
    described = body["content"]["application/json"]["schema"]["properties"]
    assert [name for name in OPTIONS if not described[name].get("description")] == []


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_every_public_call_has_a_docstring(public):
    members = [member for name, member in vars(public).items() if not name.startswith("_")]
    calls = [public, *filter(inspect.isfunction, members)]
    assert [call.__name__ for call in calls if not call.__doc__] == []
