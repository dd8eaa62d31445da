"""Installs leanstep.pth beside the package, which pyproject.toml has no way to ask for."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStartup(build_py):
    def run(self):
        super().run()
        # An editable wheel takes only what is put into the folder that it is made from.
        is_editable = self.editable_mode
        folder = (
            self.get_finalized_command("install").install_lib if is_editable else self.build_lib
        )
        self.copy_file("src/leanstep.pth", folder)


setup(cmdclass={"build_py": BuildWithStartup})
