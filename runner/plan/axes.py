"""The axes of the matrix: their values, their defaults, and how each shows in a cell's id."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from runner.dsconfig.reader import NO_CONFIG
from runner.errors import UsageError, choose_from
from runner.formatting import slug
from runner.plan import options
from runner.protocol.drivers import DRIVERS
from runner.protocol.loops import LOOPS
from runner.protocol.model_tasks import TASKS
from runner.protocol.scenarios import SCENARIOS

SHRUNK = "tiny:"  # before the name of a model that is to be shrunk
Value = int | str
Axes = Mapping[str, Value]  # one value for each axis, by the axis's name
Point = dict[str, Value]  # the same, as a dict: a place in the matrix that is not yet a cell


@dataclass(frozen=True)
class Axis:
    """One dimension of the matrix. An axis with no choices that does not take counts takes any name.

    Attributes:
        default: The value in a cell whose sweep does not name the axis.
        choices: The fixed values that it takes.
        takes_counts: Whether it also takes any whole number from 1.
        tag: The format of its value in a cell's id.
        always_tagged: Whether the id shows even its default. Most axes do not, so that a new axis changes no id.
        changes_result: Whether cells that differ on it train differently, and so cannot share a reference.
        dot_in_tag: What stands for a dot in its tag. With `p`, 0.5 shows as 0p5, and needs no digest to be safe.
    """

    default: Value
    choices: tuple[Value, ...] = ()
    takes_counts: bool = False
    tag: str = "{}"
    always_tagged: bool = False
    changes_result: bool = False
    dot_in_tag: str = "."


class AxisSet(Mapping[str, Axis]):
    """The axes of one plan by name, in the order in which they show in a cell's id.

    In the methods, `where` is the setting that named the axis, such as `matrix`, for the error message.
    """

    def __init__(self, axes: Mapping[str, Axis]) -> None:
        self._axes = dict(axes)
        self.defaults: Point = {name: axis.default for name, axis in axes.items()}

    def __getitem__(self, name: str) -> Axis:
        return self._axes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._axes)

    def __len__(self) -> int:
        return len(self._axes)

    def with_axes(self, more: Mapping[str, Axis]) -> AxisSet:
        """Returns a set with further axes after these."""
        return AxisSet({**self._axes, **more})

    def without(self, names: Iterable[str]) -> AxisSet:
        """Returns a set that lacks these axes."""
        left_out = set(names)
        return AxisSet({name: axis for name, axis in self._axes.items() if name not in left_out})

    def changing_the_result(self) -> list[str]:
        """Lists the axes on which cells must agree to share a reference."""
        return [name for name, axis in self._axes.items() if axis.changes_result]

    def find(self, name: str, where: str) -> Axis:
        """Looks up an axis, or raises UsageError."""
        if options.is_option(name):
            return Axis(options.DEFAULT)
        if name not in self._axes:
            raise UsageError(f"{where}.{name} is not an axis. {choose_from(name, self._axes, f'{where}.')}")
        return self._axes[name]

    def parse(self, name: str, raw: object, where: str) -> Value:
        """Converts what the user wrote into a value of the axis `name`, or raises UsageError."""
        if options.is_option(name):
            return options.parse(name, raw, where)
        axis = self.find(name, where)
        if isinstance(raw, bool) and "true" not in axis.choices:
            hint = "1 is off" if axis.takes_counts else choose_from(raw, axis.choices)
            raise UsageError(f"{where}.{name}: YAML reads off, on, no and yes as booleans, which it cannot be. {hint}")

        text = "none" if raw is None else str(raw).strip()
        takes_any_name = not axis.choices and not axis.takes_counts
        if takes_any_name and text and isinstance(raw, str):
            return text

        value: Value = int(text) if re.fullmatch(r"[0-9]{1,9}", text) else text.lower()
        is_count = isinstance(value, int) and value >= 1
        if value in axis.choices or (axis.takes_counts and is_count):
            return value
        raise UsageError(f"{where}.{name}={text} is not valid. {_valid_values_hint(axis, text)}")

    def parse_all(self, name: str, raw: object, where: str) -> list[Value]:
        """Converts one value, or a list of them, as `parse` does. An empty list raises UsageError."""
        items = raw if isinstance(raw, list) else [raw]
        if not items:
            raise UsageError(f"{where}.{name} has no values, which would leave no cells. Give at least one.")
        return [self.parse(name, item, where) for item in items]

    def label(self, point: Axes, names: Iterable[str] | None = None) -> str:
        """Builds a cell's id, such as `tiny-llama-z3-hpz2-n2-fp32`, from all axes or some. It is safe in a path."""
        tags = []
        shown = [*self._axes, *filter(options.is_option, point)] if names is None else list(names)
        for name in (name for name in shown if not options.is_option(name)):
            axis = self._axes[name]
            if axis.always_tagged or point.get(name, axis.default) != axis.default:
                text = str(point[name]).replace(".", axis.dot_in_tag)
                tags.append(axis.tag.format(model_slug(text) if name == "model" else slug(text)))
        if of_options := options.tag({name: point[name] for name in shown if name in point}):
            tags.append(of_options)
        return "-".join(tags)


PEFT_METHODS = (
    *("lora", "ia3", "loha", "lokr", "oft", "vera", "ln_tuning", "trainable_tokens"),
    *("prefix_tuning", "prompt_tuning", "p_tuning"),
)
PEFT_OPTIMIZERS = ("loraplus", "lorafa")
WITHOUT_DEEPSPEED = ("ddp", "fsdp", "fsdp2", "tp")  # values of `parallel`
WITH_DEEPSPEED = ("zero", "autotp", "pipeline", "ulysses", "autoep", "moe")

BUILT_IN = AxisSet(
    {
        "model": Axis("tiny-llama", always_tagged=True, changes_result=True),
        "task": Axis("auto", ("auto", *TASKS), changes_result=True),
        "zero_stage": Axis(3, (0, 1, 2, 3), tag="z{}", always_tagged=True),
        "offload": Axis("none", ("none", "optimizer", "param", "all", "nvme"), tag="offload_{}"),
        "hpz": Axis(1, ("node",), takes_counts=True, tag="hpz{}"),
        "nodes": Axis(1, takes_counts=True, tag="n{}", always_tagged=True),
        "procs_per_node": Axis("default", ("default",), takes_counts=True, tag="p{}"),
        "precision": Axis("fp32", ("fp32", "bf16", "fp16"), always_tagged=True, changes_result=True),
        "grad_accum": Axis(1, takes_counts=True, tag="ga{}"),
        "driver": Axis("engine", tuple(name for name in DRIVERS if name != "reference")),
        "scenario": Axis("train", tuple(SCENARIOS), changes_result=True),
        "resume_from": Axis("step", ("step", "epoch", "universal")),
        "parallel": Axis("zero", (*WITH_DEEPSPEED, *WITHOUT_DEEPSPEED)),
        "adapter": Axis("none", ("none", *PEFT_METHODS, "qlora"), changes_result=True),
        "attention": Axis("sdpa", ("eager", "sdpa", "flash")),
        "quantize": Axis("none", ("none", "weights", "gradients"), tag="quantize_{}"),
        "optimizer": Axis(
            "adamw", ("adamw", "sgd", "deepspeed", "own", *PEFT_OPTIMIZERS), tag="optim_{}", changes_result=True
        ),
        "checkpointing": Axis("none", ("none", "non_reentrant", "reentrant", "deepspeed", "deepspeed_non_reentrant")),
        "clipping": Axis("active", ("active", "inactive"), tag="clip_{}", changes_result=True),
        "schedule": Axis("warmup", ("warmup", "constant", "own"), tag="lr_{}", changes_result=True),
        "rows": Axis("even", ("even", "padded", "packed"), changes_result=True),
        "router_loss": Axis("default", ("default", "true", "false"), tag="router_loss_{}", changes_result=True),
        "loop": Axis("plain", tuple(LOOPS), changes_result=True),
        "defaults": Axis("recipe", ("recipe", "library"), tag="{}_defaults", changes_result=True),
        "overlap_comm": Axis("default", ("default", "true", "false"), tag="overlap_{}"),
        "run_as": Axis("probed", ("probed", "production")),
        "scaling": Axis("strong", ("strong", "weak")),
        "ds_config": Axis(NO_CONFIG),  # the name of a file of ds_config=
    }
)

# These are about the built-in training loops. With a command, their names are free for axes of the user's own.
OF_A_COMMAND = BUILT_IN.without(("task", "router_loss", "loop", "defaults"))

OFFLOADS_OPTIMIZER = ("optimizer", "all", "nvme")  # values of `offload`
OFFLOADS_PARAMETERS = ("param", "all", "nvme")


def value_of(point: Axes, name: str) -> Value:
    """A point has only the options that it sets, and one that was stored before an axis existed lacks that."""
    if name in point:
        return point[name]
    return options.DEFAULT if options.is_option(name) else BUILT_IN.defaults[name]


def model_slug(name: str) -> str:
    """A model's name as it shows in ids and paths. A shrunk one has a dot, which no other name can have there."""
    return f"tiny.{slug(name.removeprefix(SHRUNK))}" if name.startswith(SHRUNK) else slug(name)


def ranks_per_node(point: Axes, default: int) -> int:
    """Returns the point's `procs_per_node` as a number."""
    if point["procs_per_node"] == "default":
        return default
    return int(point["procs_per_node"])


def resolve(point: Axes, procs_per_node: int) -> Point:
    """Fills in the values that depend on other axes.

    `hpz=node` becomes the number of ranks on a node, and a strategy without DeepSpeed gets ZeRO stage 0. An option
    that is left at its default is dropped.
    """
    resolved = {name: value for name, value in point.items() if value != options.DEFAULT or not options.is_option(name)}
    if point["hpz"] == "node":
        resolved["hpz"] = ranks_per_node(point, procs_per_node)
    if point["parallel"] in WITHOUT_DEEPSPEED:
        resolved["zero_stage"] = 0
    return resolved


def _valid_values_hint(axis: Axis, text: str) -> str:
    if axis.takes_counts:
        alternatives = "".join(f", or {choice}" for choice in axis.choices)
        return f"Use a whole number from 1{alternatives}."
    if axis.choices:
        return choose_from(text, axis.choices)
    return "Give a name."
