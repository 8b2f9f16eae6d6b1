"""Puts the compiled kernel into a wheel. Without a compiler the wheel is pure, and uses numpy."""

import runpy
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PACKAGE = "replaysvc_core/kernel"


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package, editable = Path(__file__).parent / _PACKAGE, version == "editable"
        self._scratch = tempfile.TemporaryDirectory()
        compile_into = runpy.run_path(str(package / "build.py"))["compile_into"]
        try:
            library = compile_into(package if editable else Path(self._scratch.name))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"replaysvc will use numpy in place of its kernel: {error}")
            return
        if not editable:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(library)] = f"{_PACKAGE}/{library.name}"
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
