"""The `k8s` section of a site file. docs/sites.md explains each key."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from runner.config.numbers import Count, Positive, Whole
from runner.config.sections import ANY_CASE, Section, check_variable_names
from runner.protocol.redaction import SECRET_NAME

GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_LONGEST_MINUTES = 2880  # less than 3600, which is what YAML makes of 1:00:00


class Kubernetes(Section):
    """The settings under site.k8s."""

    context: str | None = None
    namespace: str | None = None
    claim: str = "qualify"
    keep_models: bool = False
    helper_image: str | None = None
    steward_account: str = "qualify"

    gpu_resource: str | None = None  # by default, the first of GPU_RESOURCES that the nodes have
    cpus_per_proc: Positive | None = None
    memory_gb_per_proc: Positive | None = None
    shared_memory_gb: Positive | None = None
    resources: dict[str, str] = Field(default_factory=dict)
    time_limit: Count = 120

    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: list[dict[str, Any]] = Field(default_factory=list)
    autoscales: bool = False
    queue: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)

    user: Annotated[Whole, Field(ge=0)] | Annotated[Literal["assigned"], ANY_CASE] = 65532
    service_account: str | None = None
    pull_secrets: list[str] = Field(default_factory=list)
    secrets: dict[str, str] = Field(default_factory=dict)  # by variable, SECRET/KEY

    pod_patch: dict[str, Any] = Field(default_factory=dict)
    container_patch: dict[str, Any] = Field(default_factory=dict)

    @field_validator("namespace", "claim", "steward_account", "service_account", "queue", mode="before")
    @classmethod
    def _check_object_name(cls, value: Any, field: ValidationInfo) -> Any:
        if value is not None and not re.fullmatch(_NAME, str(value)):
            raise ValueError(f"site.k8s.{field.field_name}={value} is no Kubernetes name. Use a-z, 0-9 and -.")
        return value if value is None else str(value)

    @field_validator("resources", "node_selector", "labels", mode="before")
    @classmethod
    def _values_to_text(cls, mapping: Any) -> Any:
        """YAML makes a boolean of `true` and a number of `1`, and Kubernetes takes neither."""
        if not isinstance(mapping, dict):
            return mapping
        return {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in mapping.items()}

    @field_validator("pull_secrets", "tolerations", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, (str, dict)) else value

    @field_validator("time_limit", mode="before")
    @classmethod
    def _check_time_limit(cls, value: Any) -> Any:
        if not str(value).isdecimal() or int(value) > _LONGEST_MINUTES:
            raise ValueError(
                f"site.k8s.time_limit={value} is not valid. Give whole minutes, up to {_LONGEST_MINUTES}. YAML reads "
                "4:00:00 as seconds."
            )
        return value

    @field_validator("secrets")
    @classmethod
    def _check_secrets(cls, secrets: dict[str, str]) -> dict[str, str]:
        for name, source in check_variable_names(secrets, "site.k8s.secrets").items():
            if not re.fullmatch(rf"{_NAME}/[\w.-]+", source, re.ASCII):
                raise ValueError(f"site.k8s.secrets.{name} must say where the value is kept. Write SECRET/KEY.")
        return secrets

    @field_validator("pod_patch")
    @classmethod
    def _check_pod_patch(cls, patch: dict[str, Any]) -> dict[str, Any]:
        if stray := sorted(set(patch) - {"metadata", "spec"}):
            raise ValueError(f"site.k8s.pod_patch patches a pod template. Put {stray[0]} under spec or metadata.")
        spec = patch.get("spec", {})
        if not isinstance(spec, dict) or {"containers", "initContainers"} & set(spec):
            raise ValueError("site.k8s.pod_patch cannot replace the spec or its containers. Use container_patch.")
        return patch

    @field_validator("container_patch")
    @classmethod
    def _check_container_patch(cls, patch: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(set(patch) & {"name", "image", "command", "args", "workingDir"}):
            raise ValueError(
                f"site.k8s.container_patch cannot set {reserved[0]}, which follows each stack. Leave it out."
            )
        for variable in patch.get("env") or []:
            if isinstance(variable, dict) and "value" in variable and SECRET_NAME.search(str(variable.get("name"))):
                raise ValueError(
                    f"The site sets {variable['name']} where manifests would show it. Use site.k8s.secrets."
                )
        return patch
