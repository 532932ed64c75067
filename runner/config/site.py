"""What a machine or a cluster offers. A site file names only what differs from the defaults here."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from runner.config.k8s_site import Kubernetes
from runner.config.numbers import Count, Positive
from runner.config.record import Record
from runner.config.sections import ANY_CASE, Public, Section, check_variable_names

Device = Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE]
Runtime = Literal["apptainer", "singularity", "pyxis", "podman", "docker"]
Engine = Literal["podman", "docker"]

# The launcher works these out for each job, and relies on them.
_RESERVED_SBATCH_OPTIONS = (
    *("array", "chdir", "clusters", "dependency", "error", "export", "job-name", "nodes", "ntasks", "ntasks-per-node"),
    *("output", "parsable", "quiet", "test-only", "wait"),
)
_LONGEST_PLAIN_MINUTES = 2880  # less than 3600, which is what YAML makes of 1:00:00


def slurm_minutes(text: str) -> int | None:
    """Parse a Slurm time (M, M:S, H:M:S, D-H, D-H:M or D-H:M:S) into whole minutes. None if it is not one."""
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text.strip(), re.ASCII)):
        return None
    days, first, second, third = parts.groups()
    if days is None and third is None:  # M or M:S
        return int(first)
    hours = int(days or 0) * 24 + int(first)
    return hours * 60 + int(second or 0)


class Mount(Record):
    """A folder of the host that a container sees. A site file may write it as /SOURCE[:/TARGET][:ro]."""

    source: str
    target: str
    read_only: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not (parts := re.fullmatch(r"(/[^:]*)(?::(/[^:]*))?(?::(ro|rw))?", value)):
            raise ValueError(f"The mount '{value}' is not valid. Write /SOURCE, /SOURCE:/TARGET or either with :ro.")
        return {"source": parts[1], "target": parts[2] or parts[1], "read_only": parts[3] == "ro"}


class Containers(Section):
    """The settings under site.containers. docs/sites.md explains each key."""

    runtime: Annotated[Literal["auto", "none", Runtime], ANY_CASE] = "auto"
    base: str | None = None  # the image of a side that names none
    builder: Annotated[Engine, ANY_CASE] | None = None
    repository: str | None = None
    insecure: bool = False
    mounts: list[Mount] = Field(default_factory=list)
    options: list[Public] = Field(default_factory=list)
    convert_options: list[str] = Field(default_factory=list)
    pass_env: list[str] = Field(default_factory=lambda: ["HF_TOKEN"])


class Slurm(Section):
    """The settings under site.slurm. docs/sites.md explains each key."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None
    cpus_per_proc: Count | None = None
    memory_gb_per_proc: Positive | None = None
    exclusive: bool = False
    time_limit: Count = 120
    max_nodes: Count | None = None
    max_jobs: Count | None = None
    late_files: float = Field(default=60, ge=0)
    modules: list[str] = Field(default_factory=list)
    setup: list[Public] = Field(default_factory=list)
    sbatch: dict[str, bool | int | str | None] = Field(default_factory=dict)

    @field_validator("partition", "account", "qos", "constraint", "gpu_type", mode="before")
    @classmethod
    def _to_single_line(cls, value: Any) -> Any:
        return (
            _require_single_line(str(value)) if isinstance(value, (str, int)) else value
        )  # accounts are often numbers

    @field_validator("time_limit", mode="before")
    @classmethod
    def _to_minutes(cls, value: Any) -> Any:
        if isinstance(value, int) and value > _LONGEST_PLAIN_MINUTES:
            raise ValueError(
                f"site.slurm.time_limit={value} is more than two days. If you wrote 4:00:00, YAML made seconds of it: "
                'put it in quotes. A limit that long is written "3-00:00:00".'
            )
        if not isinstance(value, str):
            return value
        minutes = slurm_minutes(value)
        if minutes is None:
            raise ValueError(f'site.slurm.time_limit={value} is not a time. Give minutes, or "HOURS:MM:SS".')
        return minutes

    @field_validator("modules", "setup", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("sbatch")
    @classmethod
    def _check_sbatch_options(cls, typed_options: dict[str, Any]) -> dict[str, Any]:
        options = {name.lstrip("-").replace("_", "-"): value for name, value in typed_options.items()}
        for name, value in options.items():
            _require_single_line(f"{name}={value}")
            if name == "time":
                raise ValueError("site.slurm.sbatch.time would defeat the packing. Set site.slurm.time_limit instead.")
            if name in _RESERVED_SBATCH_OPTIONS or not re.fullmatch(r"[a-z][a-z-]+", name):
                reserved = ", ".join(_RESERVED_SBATCH_OPTIONS)
                raise ValueError(f"site.slurm.sbatch cannot set '{name}'. Give long options other than {reserved}.")
        return options


class Site(Section):
    """A site file: the machine or cluster that a run uses."""

    device: Device = "auto"
    procs_per_node: Count | None = None
    gpu_memory_gb: Positive | None = None
    peak_tflops: Positive | None = None
    nvme_path: str | None = None
    env: dict[str, str | int | float] = Field(default_factory=dict)
    containers: Containers = Containers()
    slurm: Slurm = Slurm()
    k8s: Kubernetes = Kubernetes()

    @field_validator("env")
    @classmethod
    def _check_env(cls, variables: dict[str, Any]) -> dict[str, Any]:
        return check_variable_names(variables, "site.env")


def _require_single_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"site.slurm: {text!r} would break the batch script. Keep it to one line.")
    return text
