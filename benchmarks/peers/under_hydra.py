"""The cells as a Hydra multirun. CELLS names their folder, and LAUNCH the command for one."""

import os
import shlex
import subprocess
from pathlib import Path

import hydra
from omegaconf import DictConfig


@hydra.main(version_base=None)
def main(config: DictConfig) -> None:
    cell = Path(os.environ["CELLS"], f"{config.cell}.json")
    with cell.with_suffix(".out").open("w") as out:
        subprocess.run([*shlex.split(os.environ["LAUNCH"]), cell], stdout=out, check=True)


if __name__ == "__main__":
    main()
