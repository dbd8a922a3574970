"""Putting the libraries into the wheel, and tagging it. Other systems get a pure wheel."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parent))  # Hatchling loads this file by its path.

import libraries


class NativeLibraries(BuildHookInterface[BuilderConfig]):
    def dependencies(self) -> list[str]:
        return (
            ["ziglang>=0.13"] if libraries.processor() and not libraries.system_compiler() else []
        )

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if not (processor := libraries.processor()):
            return
        build_data.update(pure_python=False, tag=f"py3-none-manylinux_2_17_{processor}")
        if version == "editable":
            libraries.build(Path(self.root, "src", libraries.PLACE))
            return
        for path in libraries.build(Path(self._scratch.name)):
            build_data["force_include"][str(path)] = f"{libraries.PLACE}/{path.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
