import runpy
import sys
from pathlib import Path

import gramfit

EXAMPLE = Path(__file__).parents[2] / "python" / "examples" / "house_prices.py"


def test_the_worked_example_recovers_its_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(tmp_path / "model.json")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "city[Paris]" in printed
    assert "Same predictions after loading: True" in printed
    table = gramfit.load(tmp_path / "model.json").summary(level=0.999)
    assert table.n_rows < 600
    assert (
        (table.lower < [50, 3.2, -0.8, 60, 240]) & (table.upper > [50, 3.2, -0.8, 60, 240])
    ).all()
