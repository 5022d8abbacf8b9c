"""Invalid formulas and invalid rows, typed or saved, and fuzzing of both."""

import json
import random
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest

import gramfit
from gramfit.results.serialization import compute_checksum

RNG = np.random.default_rng(2)
FRAME = pd.DataFrame(
    {
        "y": RNG.normal(size=60),
        "x": RNG.normal(size=60),
        "income": RNG.uniform(1, 2, 60),
        "g": ["a", "b", "c"] * 20,
        "k": [1, 2] * 30,
    }
)
SAVED_FORMULA = (
    "y ~ g*C(k, baseline=2) + scale(income):g + poly(x * income, 2) "
    "+ bs(x, df=4, extrapolation='clip')"
)


@pytest.mark.parametrize(
    ("text", "position", "message"),
    [
        ("y ~ x + incom", 8, "no column 'incom'. Did you mean 'income'?"),
        ("y ~ I(x * Income)", 10, "Did you mean 'income'?"),
        ("y ~ {x * incom}", 9, "Did you mean 'income'?"),
        ("y ~ . - incom", 8, "Did you mean 'income'?"),
        ("y ~ lgo(x)", 4, "'lgo' is not an allowed function. Did you mean 'log'"),
        ("y ~ factor(k)", 4, "For dummies, write C(x)."),
        ("y ~ lag(x)", 4, "reads only its own row"),
        ("y ~ 1 | g | x ~ income", 14, "Instruments are written as"),
        ("y ~ x +", 6, "too few arguments"),
        ("y ~ x income", 4, "Missing operator"),
        ("y ~ (x + g", 4, "not closed"),
        ("y ~ x + g)", 9, "closes nothing"),
        ("y ~ log(x", 4, "quote context"),
        ("y ~ I(x +* 2)", 9, "Syntax error"),
        ("y ~ x**2", 4, "write I(x ** 2)"),
        ("y ~ I(x^2)", 6, "x ** 2"),
        ("y ~ 2*x", 4, "I(2 * x)"),
        ("y ~ 1/x", 4, "I(1 / x)"),
        ("y - x ~ g", 4, "I(a - b)"),
        ("y ~ I(x > 0 & k > 1)", 10, "(a > 0) & (b > 0)"),
        ("y ~ x + (0 + g)", 9, "outside all parentheses"),
        ("y ~ 0", 4, "neither a term nor an intercept"),
        ("~ x", 2, "the form 'y ~ terms'"),
        ("C(g) ~ x", 0, "one column of numbers"),
        ("y ~ log(poly(x, 2))", 8, "several columns"),
        ("y ~ poly(x, 99)", 4, "the limit of 30"),
        ("y ~ bs(x, dof=4)", 4, "unexpected keyword argument 'dof'"),
        ("y ~ C(g, Sum)", 4, "treatment contrasts"),
        ("y ~ x | g | k", 12, "Only one `|`"),
        ("y ~ x | g^k", 10, "a:b"),
        ("y ~ x | log(income)", 8, "An absorbed effect is a column"),
        ("y ~ x + [x ~ k]", 9, "cannot also be exogenous"),
        ("y ~ k + [x ~ k]", 13, "not identified"),
        ("y ~ g:[x ~ k]", 7, "must be added"),
    ],
)
def test_errors_give_the_position_and_the_remedy(text, position, message):
    with pytest.raises(ValueError, match=f"at position {position}\\.") as caught:
        gramfit.fit(FRAME, text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ x" + " + x" * 20_000, "limit is 50,000"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "nested too deeply"),
        ("y ~ x" + ":x" * 5000, "nested too deeply"),
        ("y ~ " + "abs(" * 100 + "x" + ")" * 100, "nested too deeply"),
        ("y ~ I(" + "-" * 20_000 + "x)", "nested too deeply"),
        ("y ~ (" + "+".join(f"I(x+{i})" for i in range(60)) + ")**8", "too many terms"),
        ("y ~ " + ":".join(f"I(x+{i})" for i in range(9)), "more than 8 factors"),
        ("y ~ poly(x, 30, True):poly(k, 30, True):poly(income, 30, True)", "27,000 columns"),
    ],
    ids=lambda value: value[:24],
)
def test_limits(text, message):
    with pytest.raises(ValueError, match=message):
        gramfit.fit(FRAME, text)


def test_invalid_rows():
    frame = FRAME.assign(income=FRAME.income.where(FRAME.index != 7, -1.0))
    for text in ("y ~ log(income)", "log(income) ~ 1", "log(income) ~ sqrt(income)"):
        with pytest.raises(ValueError, match=r"NaN .* in row 7, column '\w+\(income\)'"):
            gramfit.fit(frame, text)
        assert gramfit.fit(frame, text, missing="drop").n_dropped == 1
    with pytest.raises(ValueError, match=r"infinity in row 0, column 'log\(k - 1\)'"):
        gramfit.fit(frame, "y ~ center(log(k - 1))", missing="drop")


@pytest.mark.parametrize(
    "term", ["I(x > 0)", "I(x ** 0)", "C(x > 0)", "I(g == 'a')", "k:g", "x:C(k)"]
)
def test_a_missing_input_is_never_a_number(term):
    frame = FRAME.copy()
    frame.loc[4, ["x", "g"]] = None
    with pytest.raises(ValueError, match="missing value in row 4"):
        gramfit.fit(frame, f"y ~ 0 + {term}")
    fit = gramfit.fit(frame, f"y ~ 0 + {term}", missing="drop")
    assert np.flatnonzero(np.isnan(fit.predict(frame))).tolist() == [4]


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("y ~ log(g)", TypeError, "holds text"),
        ("y ~ center(g)", TypeError, "holds text"),
        ("g ~ x", TypeError, "y holds text"),
        ("y ~ I(k == '1')", TypeError, "compares numbers with text"),
        ("y ~ I(g > 'a')", TypeError, "Text is compared with text by =="),
        ("y ~ C(g, baseline='A')", ValueError, "not a level .* Did you mean 'a'"),
        ("y ~ poly(k, 2)", ValueError, "only 2 distinct values"),
        ("y ~ scale(0 * x)", ValueError, "constant"),
        ("y ~ bs(k, df=8)", ValueError, "strictly between the bounds"),
        ("y ~ bs(x, lower_bound=0)", ValueError, "outside the bounds"),
    ],
)
def test_factors_that_the_data_do_not_allow(text, error, message):
    with pytest.raises(error, match=message):
        gramfit.fit(FRAME, text)


def test_inputs_without_names_and_unsupported_parts():
    with pytest.raises(TypeError, match="is a formula, so X must be a data frame"):
        gramfit.fit(np.ones((3, 2)), "y ~ x")
    with pytest.raises(TypeError, match="X must be a data frame or a dict"):
        gramfit.fit(FRAME, "y ~ center(x) + k").predict(np.ones((3, 2)))
    with pytest.raises(ValueError, match="cannot absorb"):
        gramfit.fit_rolling(FRAME, "y ~ x | g", 10)
    with pytest.raises(ValueError, match="does not take"):
        gramfit.cross_validate(FRAME, "y ~ [x ~ k]")
    with pytest.raises(ValueError, match="has no terms"):
        gramfit.fit(FRAME, "y ~ 1", intercept=False)
    with pytest.raises(ValueError, match="a term other than the intercept"):
        gramfit.fit(FRAME, "y ~ 1", solver="cg")
    with pytest.raises(ValueError, match="not both"):
        gramfit.fit(FRAME, "y ~ x | g", absorb="k")


def test_prediction_outside_the_training_data():
    training = FRAME[(FRAME.g != "c") | (FRAME.k != 2)]
    with pytest.raises(ValueError, match=r"combination of levels \('c', 2\) in row 5"):
        gramfit.fit(training, "y ~ g*C(k)").predict(FRAME)
    with pytest.raises(ValueError, match="unseen level 'd' in row 0"):
        gramfit.fit(FRAME, "y ~ x:g").predict(FRAME.assign(g="d"))
    with pytest.raises(
        ValueError, match=r"value 3\.0 in row 0, column 'income'.* outside the bounds"
    ):
        gramfit.fit(FRAME, "y ~ bs(income)").predict([3.0])
    extended = gramfit.fit(FRAME, "y ~ bs(income, extrapolation='extend')").predict([3.0])
    assert extended == pytest.approx(gramfit.fit(FRAME, "y ~ poly(income, 3)").predict([3.0]))


def save_content(content, path):
    path.write_text(json.dumps({**content, "sha256": compute_checksum(content)}))
    return path


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("formula") / "fit.json"
    gramfit.fit(FRAME, SAVED_FORMULA).save(path)
    return path


@pytest.mark.parametrize(
    "code",
    [
        "open('marker', 'w')",
        "x.__class__",
        "np.save('marker.npy', x)",
        "I([open('marker', 'w') for _ in x])",
        "I((lambda: open('marker', 'w'))())",
        "center(x, open('marker', 'w'))",
        "C(g, baseline=open('marker', 'w'))",
        'I(f\'{open("marker", "w")}\')',
    ],
)
def test_code_is_refused_and_not_run(code, saved_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in (f"y ~ {code}", f"{code} ~ x"):
        with pytest.raises(ValueError, match="formula is invalid"):
            gramfit.fit(FRAME, text)
    content = json.loads(saved_path.read_text())
    content["sections"]["formula"]["factors"][0]["expression"] = code
    with pytest.raises(ValueError, match=r"is damaged.*formula is invalid"):
        gramfit.load(save_content(content, tmp_path / "fit.json"))
    assert [path.name for path in tmp_path.iterdir()] == ["fit.json"]


def test_loading_and_predicting_need_no_formulaic(saved_path):
    program = f"""
import sys
sys.modules["formulaic"] = None
import gramfit
row = {{"x": [0.5], "income": [1.5], "g": ["b"], "k": [1]}}
print(gramfit.load({str(saved_path)!r}).predict(row)[0])
try:
    gramfit.fit(row, "x ~ k")
except ImportError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    row = pd.DataFrame({"x": [0.5], "income": [1.5], "g": ["b"], "k": [1]})
    assert result.stderr == ""
    assert float(result.stdout.split()[0]) == gramfit.fit(FRAME, SAVED_FORMULA).predict(row)[0]
    assert "gramfit[formula]" in result.stdout


def generate_expression(rng, depth):
    if not depth or rng.random() < 0.25:
        return rng.choice(["x", "income", "k", "`x`", "x", "g", "2", "0", "1e308", "'a'", "True"])
    template = rng.choice(
        [
            "log({0})",
            "({0} + {1})",
            "({0} ** {1})",
            "({0} // {1})",
            "({0} < {1})",
            "({0} == {1})",
            "(0 < {0} < {1})",
            "({0} in [1, 2])",
            "({0} and {1} and x)",
            "-{0}",
            "center({0})",
            "scale({0})",
            "where({0}, {1}, 1)",
        ]
    )
    return template.format(*(generate_expression(rng, depth - 1) for _ in range(2)))


def generate_formula(rng):
    templates = ["I({})", "C({})", "poly({}, 2)", "bs({}, df=4)", "{{{}}}", "g", "x", ".", "1", "0"]
    text = rng.choice(["y", "y", "y + k", "scale(y)"]) + " ~ "
    for index in range(rng.randint(1, 3)):
        text += rng.choice("+++-:*/|") * bool(index)
        text += rng.choice(templates).format(generate_expression(rng, 2))
    for _ in range(rng.choice([0, 0, 1, 3])):
        start = rng.randrange(len(text))
        text = (
            text[:start]
            + rng.choice(["", *"()[]{}`'\"\\~.,%^#=\n\0é\ud800"])
            + text[start + rng.randint(0, 2) :]
        )
    return text


def check_fuzzed_formula(text, path):
    """Return whether `text` was accepted. If so, its saved fit predicts the same bits."""
    with warnings.catch_warnings(action="ignore", category=gramfit.RankWarning):
        try:
            fit = gramfit.fit(FRAME, text, missing="drop")
        except (ValueError, TypeError) as error:
            # An error from NumPy or from Python itself would not end as a sentence or a caret.
            assert str(error).endswith((".", "^", "?")), text
            return False
    fit.save(path)
    np.testing.assert_array_equal(gramfit.load(path).predict(FRAME), fit.predict(FRAME), text)
    return True


def test_fuzzed_formulas(tmp_path):
    rng = random.Random(0)
    results = [check_fuzzed_formula(generate_formula(rng), tmp_path / "f.json") for _ in range(400)]
    assert 50 < sum(results) < 350


def list_paths(value):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield value, key
        if isinstance(item, dict | list):
            yield from list_paths(item)


def check_fuzzed_file(rng, original_path, path):
    """Return whether a file with one changed field loads. If so, it predicts or says why not."""
    content = json.loads(original_path.read_text())
    paths = list(list_paths(content["sections"]["formula"]))
    (container, key), (other, other_key) = rng.choice(paths), rng.choice(paths)
    values = [None, True, -1, 0, 10**400, 1e308, "", "x", "[1]", "[[", '["a",[]]', [], {}, [0, 0]]
    container[key] = rng.choice([*values, *[json.loads(json.dumps(other[other_key]))] * 5])
    if rng.random() < 0.2:
        del container[key]
    try:
        fit = gramfit.load(save_content(content, path))
    except ValueError as error:
        assert "is damaged" in str(error) or "newer version" in str(error)
        return False
    try:
        assert fit.predict(FRAME).shape == (len(FRAME),)
    except (ValueError, TypeError) as error:
        assert str(error).endswith("."), content["sections"]
    return True


def test_fuzzed_saved_fits(saved_path, tmp_path):
    rng = random.Random(0)
    results = [check_fuzzed_file(rng, saved_path, tmp_path / "fit.json") for _ in range(200)]
    assert 0 < sum(results) < 150
