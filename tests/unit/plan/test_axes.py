"""Axes belong to a plan, so one plan can have an axis that others lack."""

import pytest

from runner.errors import UsageError
from runner.plan import axes, request


def planned_ids(*arguments):
    return [cell.id for cell in request.read(["device=cpu", *arguments]).plan.cells]


def test_an_added_axis_is_expanded_and_shows_in_an_id_only_away_from_its_default(monkeypatch):
    bucket = axes.Axis("large", ("small", "large"), tag="bucket_{}")
    (plain,) = planned_ids("matrix.nodes=1")
    with monkeypatch.context() as patch:
        patch.setattr(axes, "BUILT_IN", axes.BUILT_IN.with_axes({"bucket": bucket}))
        assert planned_ids("matrix.nodes=1", "matrix.bucket=large,small") == [plain, f"{plain}-bucket_small"]
    with pytest.raises(UsageError, match=r"matrix\.bucket is not an axis"):
        planned_ids("matrix.bucket=small")
