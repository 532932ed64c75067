"""Turns a sweep into the cells of a plan."""

from __future__ import annotations

import fnmatch
import itertools
import math
from collections.abc import Collection, Iterable, Mapping

from runner.config.settings import Settings
from runner.dsconfig.reader import UserConfig
from runner.errors import require_a_cell
from runner.plan import devices, options, packages, production, requested, rules, timing
from runner.plan.axes import Point
from runner.plan.cell_config import advice, user_axes
from runner.plan.cell_maker import CellMaker
from runner.plan.cells import Cell, Plan, Skip
from runner.plan.command import CommandTemplate
from runner.plan.matrix import Expansion, Matrix
from runner.plan.models import Model

_MIN_GLOBAL_BATCH = 16


def plan(
    settings: Settings,
    matrix: Matrix,
    models: Mapping[str, Model],
    gpus: int,
    *,
    data_digest: str | None,
    template: CommandTemplate | None,
    candidate_configs: Mapping[str, UserConfig],
    packages_to_test: Collection[str] | None,
    optional_models: Collection[str] = (),
    has_a_candidate: bool = True,
) -> Plan:
    """Expands the matrix, sets the invalid points aside, and builds the cells and their controls.

    Args:
        settings: The run's settings.
        matrix: The axes to vary.
        models: What each value of the `model` axis stands for.
        gpus: The number of GPUs in one machine.
        data_digest: A digest of the user's own text, if there is any.
        template: The user's own command, if there is one.
        candidate_configs: By stack, the config of each candidate that has its own.
        packages_to_test: The packages to add cells for. None if a sweep was named, which gets no added cells.
        optional_models: Those that the run can qualify without.
        has_a_candidate: Whether there is a stack to compare with the baseline.

    Raises:
        UsageError: The settings contradict each other or the hardware, or `cells=` matches nothing.
    """
    device = devices.choose_device(settings, gpus)
    if device == "cuda":
        devices.check_ranks_per_gpu(settings, template)
    procs_per_node = devices.choose_procs_per_node(settings, matrix, template, device, gpus)
    gpu_limit = gpus if settings.launcher.name == "local" and device == "cuda" else None
    context = rules.RuleContext(procs_per_node, settings.steps, settings.global_batch, models, matrix.configs)

    expansion = matrix.expand(context)
    points = requested.points_by_id(expansion.points, matrix, template)
    if packages_to_test is not None and not template and not settings.only:
        points |= _package_variants(expansion.points, matrix, context, packages_to_test, settings.cells)
    valid_points, skipped = _split_by_validity(points, context)
    optional_ids = _optional_ids(expansion, matrix)
    if device == "cuda":
        valid_points = production.with_twins(valid_points, matrix, template, without=optional_ids)

    global_batch = settings.global_batch or _default_global_batch(valid_points.values(), context)
    maker = CellMaker(settings, context, matrix, device, gpu_limit, global_batch, template)
    cells = [maker.make(valid_points[cell_id]) for cell_id in _select_ids(list(valid_points), settings.cells)]
    cells = [cell.model_copy(update={"optional": True}) if cell.id in optional_ids else cell for cell in cells]

    groups = _group_by_reference(cells)
    controls = {name: maker.make_control(members) for name, members in groups.items()}
    cells_to_run = list(itertools.chain(*groups.values(), controls.values()))
    candidate_cells = {}
    for stack, config in candidate_configs.items():
        candidate_cells[stack] = {cell.id: maker.with_candidate_config(config, cell) for cell in cells_to_run}

    finder = requested.RequestedFinder(settings, matrix, expansion, context, template, cells, optional_models)
    planned_models = dict.fromkeys(cell.model for cell in cells)
    all_configs = [*matrix.configs.values(), *candidate_configs.values()]
    with_a_gpu_each = [cell for cell in cells if gpu_limit is None or cell.ranks <= gpu_limit]
    spot_checks = timing.spot_checks(settings.timing, matrix.axis_set, valid_points, with_a_gpu_each)
    return Plan(
        cells=cells,
        skipped=skipped,
        controls=controls,
        models={name: model for name, model in models.items() if name in planned_models},
        optional_models=[name for name in planned_models if name in optional_models],
        trust_remote_code=settings.trust_remote_code,
        coverage=None if settings.cells else expansion.coverage,
        device=device,
        procs_per_node=procs_per_node,
        ranks_per_gpu=_most_ranks_per_gpu(cells_to_run, gpu_limit),
        shared_gpus=gpu_limit if devices.most_ranks_per_gpu(settings, template) > 1 else None,
        steps=settings.steps,
        seq_len=settings.seq_len,
        seed=settings.seed,
        data=data_digest,
        recipe=settings.recipe,
        reference="control" if settings.control and settings.reference == "auto" else settings.reference,
        timed=timing.plan(settings.timing, device, spot_checks if has_a_candidate else []),
        peak_tflops=settings.site.peak_tflops,
        command=template.job if template else None,
        changed=candidate_cells,
        warnings=_config_warnings(all_configs, expansion.points, context, matrix.named_axes),
        requested=finder.find_all(candidate_configs, candidate_cells),
        overridden=_overridden_values(matrix.configs, cells),
    )


def _package_variants(
    points: list[Point],
    matrix: Matrix,
    context: rules.RuleContext,
    packages_to_test: Collection[str],
    selected_ids: Collection[str],
) -> dict[str, Point]:
    """Copies each point with the changes that make it run a package, and returns the valid copies by id.

    A copy that `cells=` names is included even if its package is not under test.
    """
    variants = {}
    for package, changes in packages.VARIANTS.items():
        is_under_test = package in packages_to_test
        if not is_under_test and not selected_ids:
            continue
        for change, point in itertools.product(changes, points):
            variant = point | {axis: value for axis, value in change.items() if axis not in matrix.named_axes}
            cell_id = matrix.axis_set.label(variant)
            if (is_under_test or cell_id in selected_ids) and rules.why_invalid(variant, context) is None:
                variants[cell_id] = variant
    return variants


def _optional_ids(expansion: Expansion, matrix: Matrix) -> set[str]:
    """No cell is optional where the command line sets an option, since the user has asked for that key."""
    if any(map(options.is_option, matrix.command_line_axes)):
        return set()
    return set(map(matrix.axis_set.label, expansion.optional))


def _split_by_validity(points: dict[str, Point], context: rules.RuleContext) -> tuple[dict[str, Point], list[Skip]]:
    valid = {}
    skipped = []
    for cell_id, point in points.items():
        reason = rules.why_invalid(point, context)
        if reason is None:
            valid[cell_id] = point
        else:
            skipped.append(Skip(id=cell_id, axes=point, reason=reason))
    return valid, skipped


def _default_global_batch(points: Iterable[Point], context: rules.RuleContext) -> int:
    """Finds the smallest batch, not below the minimum, that splits evenly in every point."""
    divisor = math.lcm(*(context.micro_batches_per_step(point) for point in points))
    return divisor * math.ceil(_MIN_GLOBAL_BATCH / divisor)


def _select_ids(ids: list[str], patterns: list[str]) -> list[str]:
    if not patterns:
        return ids
    for pattern in patterns:
        require_a_cell(pattern, ids, "cells=")
    return [cell_id for cell_id in ids if any(fnmatch.fnmatchcase(cell_id, pattern) for pattern in patterns)]


def _group_by_reference(cells: list[Cell]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.cannot_run is None:
            groups.setdefault(cell.reference_group, []).append(cell)
    return groups


def _most_ranks_per_gpu(cells: list[Cell], gpu_limit: int | None) -> int:
    if not gpu_limit:
        return 1
    return max((math.ceil(cell.ranks / gpu_limit) for cell in cells), default=1)


def _config_warnings(
    configs: list[UserConfig], points: list[Point], context: rules.RuleContext, named_axes: set[str]
) -> list[str]:
    world_sizes = {context.world_size(point) for point in points}
    warnings = []
    for config in configs:
        warnings += advice.warnings_for(config, world_sizes, named_axes)
    return list(dict.fromkeys(warnings))


def _overridden_values(configs: Mapping[str, UserConfig], cells: list[Cell]) -> dict[str, list[str]]:
    """Finds, by config file, those of its values that the command line has replaced in every cell."""
    overridden: dict[str, list[str]] = {}
    for name, config in configs.items():
        config_cells = [cell for cell in cells if cell.axes["ds_config"] == name]
        replaced = []
        for axis, value in user_axes.stated_axes(config).items():
            if all(cell.axes[axis] != value for cell in config_cells):
                replaced.append(f"{axis}={value}")
        if config_cells and replaced:
            overridden[config.path.name] = replaced
    return overridden
