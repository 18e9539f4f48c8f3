"""The README's example runs, and the manual's names and links are current."""

import re

import numpy as np
import pytest

import relax_blas
from support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_readme_example(monkeypatch, tmp_path):
    pytest.importorskip("torch")
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.S)
    scope = {}
    monkeypatch.chdir(tmp_path)
    exec(code, scope)
    assert len(scope["compiled"].backends) == 1
    exact = scope["model"].double()(scope["x"].double()).detach().numpy()
    np.testing.assert_allclose(scope["y"], exact, rtol=2**-10, atol=1e-5)


def test_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    names = [*relax_blas.__all__, *(f"ops.{name}" for name in relax_blas.ops.__all__)]
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for link in re.findall(r"\]\((?!https:)(\S+?)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
