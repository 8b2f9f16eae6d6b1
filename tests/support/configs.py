"""The smallest of the example configurations, which has the variants that no preset uses."""

from replaysvc_dreamer._config.yaml_file import read_file
from support.pages import ROOT

TINY_FILE = ROOT / "examples/configs/tiny.yaml"
TINY_SETTINGS = read_file(TINY_FILE)
