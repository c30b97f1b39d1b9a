"""The manual's examples that compile for H100s."""

import re
from pathlib import Path

from tests.trees import lenient


def test_the_plan_for_rented_devices_runs():
    page = (Path(__file__).parents[2] / "docs/memory.md").read_text("utf-8")
    (block,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    names = {}
    with lenient():
        exec(block, names)
    assert names["plan"].parameters == 100 * 8192**2 and names["plan"].sent_between_hosts > 0
