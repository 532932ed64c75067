"""The short form of `make test-chaos`: each fault once, in real training."""

import pytest

from benchmarks.chaos.campaign import Campaign
from benchmarks.chaos.faults import FAULTS

pytestmark = [pytest.mark.training, pytest.mark.slow]


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    return Campaign(tmp_path_factory.mktemp("chaos"), seed=1)


@pytest.mark.parametrize("number", range(len(FAULTS)), ids=FAULTS)
def test_the_same_command_then_ends_as_an_undisturbed_one(campaign, number):
    assert campaign.trial(number, "sound")["problems"] == []
    assert campaign.usual("sound")["status"] == 0
