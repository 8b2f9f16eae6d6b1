import dataclasses

import pytest

import replaysvc
from replaysvc.cli import main


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str


class Commands:
    """The real command line, run in this process on a store of the test's own."""

    def __init__(self, store, capsys):
        self.store, self._capsys = store, capsys

    def run(self, *arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Result(status, *self._capsys.readouterr())

    def bring(self, source, *flags, dataset="d", status=0):
        result = self.run("import", source, "--store", self.store, "--dataset", dataset, *flags)
        assert result.status == status, result.err or result.out
        return result

    def take(self, destination, *flags, dataset="d", status=0):
        arguments = ("--store", self.store, "--dataset", dataset)
        result = self.run("export", destination, *arguments, *flags)
        assert result.status == status, result.err or result.out
        return result

    def episodes(self, dataset="d"):
        with replaysvc.open(self.store) as client:
            data = client.dataset(dataset)
            return [data.episode(summary.id) for summary in data.episodes()]

    def summaries(self, dataset="d"):
        with replaysvc.open(self.store) as client:
            return list(client.dataset(dataset).episodes())

    def follows(self):
        """For each episode, the number of the one before it in its chain."""
        summaries = self.summaries()
        numbers = {summary.id: number for number, summary in enumerate(summaries)}
        return [numbers.get(summary.follows) for summary in summaries]

    def info(self, dataset="d"):
        with replaysvc.open(self.store) as client:
            return client.dataset(dataset).info()


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    for name in ("REPLAYSVC_STORE", "REPLAYSVC_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    return Commands(tmp_path / "store", capsys)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    return folder
