"""A reader who searches for a name finds one thing."""

import re
from collections import Counter

from tests.support.paths import ROOT


def test_no_two_public_classes_have_one_name():
    sources = (file.read_text() for file in (ROOT / "flash").rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class ([A-Z]\w*)", source, re.MULTILINE))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
