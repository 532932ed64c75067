"""The cells as one parametrised ReFrame test. CELLS names their folder, and LAUNCH the command for one."""

import os
from pathlib import Path

import reframe
from reframe.core.builtins import parameter, run_before, sanity_function
from reframe.utility import sanity


@reframe.simple_test
class Cell(reframe.RunOnlyRegressionTest):
    cell = parameter(sorted(path.stem for path in Path(os.environ["CELLS"]).glob("*.json")))
    valid_systems = valid_prog_environs = ["*"]  # noqa: RUF012

    @run_before("run")
    def command(self) -> None:
        self.executable = f"{os.environ['LAUNCH']} {os.environ['CELLS']}/{self.cell}.json"

    @sanity_function
    def trained(self) -> object:
        return sanity.assert_found('"loss"', self.stdout)
