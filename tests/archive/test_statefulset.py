"""docker/statefulset.yaml, against Kubernetes' own schema and against the server that it starts."""

import argparse
import re

import kubernetes_validate
import pytest
import yaml

from replaysvc.cli import serve
from support.pages import ROOT
from support.server import Server

TEXT = (ROOT / "docker" / "statefulset.yaml").read_text()
SERVICE, STATEFUL_SET = yaml.safe_load_all(TEXT)
POD = STATEFUL_SET["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]


def check(text, version="1.36"):
    for resource in yaml.safe_load_all(text):
        assert kubernetes_validate.validate(resource, version, strict=True) == version


def arguments(**variables):
    """As the kubelet expands them. One that is not declared would be passed on as it stands."""
    declared = {item["name"]: variables.get(item["name"]) for item in CONTAINER["env"]}
    return [re.sub(r"\$\((\w+)\)", lambda m: declared[m[1]], text) for text in CONTAINER["args"]]


@pytest.mark.parametrize("version", ["1.30", "1.36"])
def test_it_fits_the_schema(version):
    check(TEXT, version)


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("startupProbe:", "startUpProbe:", "startUpProbe"),
        ("replicas: 4", "replicas: four", "'four' is not of type"),
        ("mountPath: /data", "readOnly: false", "'mountPath' is a required"),
    ],
)
def test_the_check_can_fail(right, wrong, words):
    with pytest.raises(kubernetes_validate.ValidationError, match=words):
        check(TEXT.replace(right, wrong))


def test_its_parts_agree_where_the_schema_cannot_tell():
    spec, parser = STATEFUL_SET["spec"], argparse.ArgumentParser()
    serve.add_arguments(parser)
    args = parser.parse_args(arguments(ARCHIVE="s3://bucket/run", POD_NAME="replaysvc-3")[1:])
    assert args.archive == "s3://bucket/run/replaysvc-3"
    assert args.archive_stop_seconds < POD["spec"]["terminationGracePeriodSeconds"]
    assert spec["serviceName"] == SERVICE["metadata"]["name"]
    assert SERVICE["spec"]["clusterIP"] == "None"
    assert (
        SERVICE["spec"]["selector"] == spec["selector"]["matchLabels"] == POD["metadata"]["labels"]
    )
    assert (
        args.port == CONTAINER["ports"][0]["containerPort"] == SERVICE["spec"]["ports"][0]["port"]
    )
    claim = spec["volumeClaimTemplates"][0]["metadata"]["name"]
    assert CONTAINER["volumeMounts"] == [{"name": claim, "mountPath": args.store}]
    user = POD["spec"]["securityContext"]["runAsUser"]
    assert f"USER {user}:" in (ROOT / "docker" / "Dockerfile").read_text()


def test_its_command_starts_a_server_that_answers_its_probes(site, tmp_path):
    flags = arguments(ARCHIVE=site.url, POD_NAME="replaysvc-0")[1:]
    here = ["--store", tmp_path / "store", "--host", "127.0.0.1", "--token", "secret"]
    (tmp_path / "store" / "lost+found").mkdir(parents=True)
    with Server(tmp_path, *flags, *here) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.request("GET", CONTAINER[probe]["httpGet"]["path"]).status == 200
    assert list(site.sizes()) == ["replaysvc-0/index.json"]
