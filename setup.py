"""Makes an editable install importable beside a clone named graft. The rest is in pyproject.toml.

Python takes such a folder for an empty namespace package, unless sys.path also leads to a real one.
setuptools' own finder is asked too late, so the install gets a package that loads the checkout's.
"""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

_FORWARDER = """\
import sys
from importlib.util import module_from_spec, spec_from_file_location

spec = spec_from_file_location(__name__, {source!r})
sys.modules[__name__] = module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
"""


class BuildWithForwarder(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            package = Path(self.get_finalized_command("install").install_lib, "graft")
            package.mkdir(parents=True)
            source = str(Path("graft/__init__.py").resolve())
            (package / "__init__.py").write_text(_FORWARDER.format(source=source), "utf-8")


setup(cmdclass={"build_py": BuildWithForwarder})
