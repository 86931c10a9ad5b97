"""The manual's text, for the tests that run its examples."""

import re

from tests.commands import ROOT


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def section(name, heading):
    """From that heading to the next one of the second level."""
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", page(name), re.DOTALL | re.MULTILINE)[1]
