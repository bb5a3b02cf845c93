import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from rungwise.report.page import (
    Bullets,
    Code,
    Figures,
    Highlight,
    Highlights,
    Section,
    Table,
    render_page,
)
from rungwise.report.style import THIRD, WIDE, figure_style, log_axis, new_figure

TYPED = '<b>$\\frac$ & id="x" url(#y) 1.23456 学习率'


@figure_style()
def figure(label="line", x=(1, 10)):
    drawn, (axes,) = new_figure(WIDE if label == TYPED else THIRD)
    axes.plot(x, [1, 2], "o-", label=label)
    axes.set_yticks([1, 2], [label, label])
    axes.set_title(label)
    axes.legend()
    log_axis(axes, "x", label)
    return drawn


def page_with(text):
    blocks = [
        text,
        Highlights([Highlight(text, text, text)]),
        Table([text], [[text * 3]], text),
        Bullets([text]),
        Code(text),
        Figures([figure(text), figure(text)], text),
    ]
    return render_page(text, text, [Section(text, blocks), Section("Empty", [])])


@pytest.mark.filterwarnings("error")
def test_text_stays_text_whatever_the_users_matplotlib_settings():
    with matplotlib.rc_context({"text.usetex": True}):
        html = page_with(TYPED)
    assert "<b>" not in html
    drawing = ElementTree.fromstring(re.search("<svg.*?</svg>", html)[0].replace("xlink:", ""))
    assert [text.text for text in drawing.iter("text")].count(TYPED) == 5


def test_the_page_is_whole_offline_and_repeatable():
    html = page_with("words")
    ids = re.findall(r' id="([^"]*)"', html)
    assert len(ids) == len(set(ids))
    assert set() < set(re.findall(r'(?:href="|url\()#([^")]*)', html)) <= set(ids)
    assert not re.search(r"<script|<link|https?:| src=", html)
    assert "Empty" not in html
    assert html == page_with("words")


@pytest.mark.parametrize("x", [(3e-3, 3.3e-3), (1e-3, 0.02), (2e-4, 0.3), (1e15, 1e26), (5, 5)])
def test_a_log_axis_has_a_few_distinct_ticks_over_any_range(x):
    axes = figure(x=x).axes[0]
    low, high = axes.get_xlim()
    shown = [t.get_text() for t in axes.get_xticklabels() if low <= t.get_position()[0] <= high]
    assert 2 <= len(shown) == len(set(shown)) <= 7


def test_reports_need_neither_pyplot_nor_torch():
    script = "import sys, rungwise.report.runs; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert loaded & {"matplotlib", "matplotlib.pyplot", "torch"} == {"matplotlib"}
