"""maketables sets fits side by side, and long summaries stay short."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import gramfit

maketables = pytest.importorskip("maketables")


@pytest.fixture(scope="module")
def firms():
    return sm.datasets.grunfeld.load_pandas().data


def test_a_table_has_the_numbers_of_each_summary(firms):
    fits = [
        gramfit.fit(firms, "invest ~ value", cov="HC1"),
        gramfit.fit(firms, "invest ~ value + capital | firm + year", clusters=["firm", "year"]),
        gramfit.fit(firms, "invest ~ [value ~ capital]"),
        gramfit.fit(firms, "invest ~ value", ridge=1.0),
    ]
    table = maketables.ETable(fits, coef_fmt="b:.6f se:.6f ci90l:.6f").df.droplevel(0)
    for fit, cell in zip(fits, table.loc["value"], strict=True):
        row = fit.summary(0.9).to_frame().set_index("term").loc["value"]
        assert cell == f"{row.estimate:.6f} {row.std_error:.6f} {row.lower:.6f}".replace("nan", "-")
    assert table.loc["firm"].tolist() == table.loc["year"].tolist() == ["-", "x", "-", "-"]
    assert table.loc["S.E. type"].tolist() == ["HC1", "clustered", "classical", "-"]
    assert table.loc["Clusters"].tolist() == ["-", "11 × 20", "-", "-"]
    assert table.loc["Observations"].tolist() == ["220"] * 4
    assert float(table.loc["Within R²"].iloc[1]) == pytest.approx(fits[1].within_r2, abs=1e-3)
    expected = fits[2].summary().first_stage_f["value"]
    assert float(table.loc["First-stage F"].iloc[2]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("degree", [1, 2])
def test_names_stay_text_in_every_format(degree):
    rng = np.random.default_rng(0)
    names = ["log_y", "R&D %", r"<b>$\input{x}^~#|", "floor_area [m2]", "a_[0]b", "ABC(x_1)"]
    frame = pd.DataFrame(rng.normal(size=(90, 6)), columns=names)
    frame["my_city"], frame["firm_id"] = rng.choice(["A", "B&C_d"], 90), np.arange(90) % 5
    absorbed = gramfit.fit(frame, "log_y ~ `R&D %` * my_city | firm_id")
    table = maketables.ETable([gramfit.fit(frame, "log_y", degree=degree), absorbed])
    latex = table.make("tex")
    for text in (r"log\_y", r"R\&D \%", r"my\_city=B\&C\_d", r"floor\_area [m2]", r"firm\_id"):
        assert text in latex
    assert not re.search(r"(?<!\\)[_%#]|\\input|\N{WORD JOINER}", latex)
    cells = [row.cells[0].text for row in table.make("docx").tables[0].rows]
    assert {*names[1:], "my_city=B&C_d", "firm_id"} <= set(cells)
    assert "<b>" not in table.make("gt").as_raw_html()


def test_keep_and_labels_take_the_names_of_the_data(firms):
    fit = gramfit.fit(firms.rename(columns={"value": "market_value"}), "invest")
    table = maketables.ETable(fit, keep="market_value", labels={"market_value": "Value"})
    assert table.df.loc["coef"].index.tolist() == ["Value"]


def test_several_targets_are_refused(firms):
    with pytest.raises(ValueError, match="one target"):
        maketables.ETable(gramfit.fit(firms, ["invest", "value"]))


def test_a_summary_abridges_levels_and_keeps_the_other_terms():
    rng = np.random.default_rng(0)
    frame = {"shop": pd.Categorical(np.arange(900) % 300), "price": rng.random(900)}
    summary = gramfit.fit(pd.DataFrame(frame), rng.random(900)).summary()
    for text in (repr(summary), summary._repr_html_()):
        assert (text.count("shop["), text.count("… 296 more"), text.count("price")) == (3, 1, 1)
    assert len(summary.to_frame()) == 301
