"""The layer report and the plots."""

import io
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from matplotlib.figure import Figure

import gradtx

PARAMS = {"blocks": jnp.array([[3.0, 4.0], [30.0, 40.0]]), "bias": jnp.zeros(2), "calls": 3}
GRADS = {"blocks": jnp.array([[0.0, 1.0], [60.0, 80.0]]), "bias": jnp.ones(2), "calls": 0}
AWKWARD = "<img src=x>&$a_{$\x1b"


def test_a_row_for_each_layer_as_plain_data():
    rows = json.loads(json.dumps(gradtx.layer_report(PARAMS, GRADS, stacked="blocks")))
    assert [(row["name"], row["ratio"], row["limiting"]) for row in rows] == [
        ("bias", 0, False),
        ("blocks[0]", 5, False),
        ("blocks[1]", 0.5, True),
    ]
    assert (rows[2]["path"], rows[2]["layer"]) == ("blocks", [1])
    assert (rows[2]["weight_norm"], rows[2]["grad_norm"]) == (50, 100)


def test_what_limits_the_rate():
    assert (
        gradtx.layer_report(PARAMS, GRADS | {"bias": jnp.full(2, np.nan)}).limiting["path"]
        == "bias"
    )
    assert gradtx.layer_report(PARAMS, jax.tree.map(jnp.zeros_like, GRADS)).limiting is None
    assert gradtx.layer_report(PARAMS, GRADS, stacked="blocks", exclude=gradtx.vectors) == []


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("data"), jax.P(None, "data")])
def test_sharded_leaves_give_the_same_report(kind, spec):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",), (kind,)), spec)
    whole = [{"blocks": tree["blocks"]} for tree in (PARAMS, GRADS)]
    placed = jax.device_put(whole, [sharding, jax.devices()[3]])
    report = gradtx.layer_report(*placed, stacked="blocks")
    assert [(row["weight_norm"], row["grad_norm"]) for row in report] == [(5, 1), (50, 100)]


def test_boxed_and_narrow_parameters():
    params = nnx.state(nnx.Linear(300, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    report = gradtx.layer_report(params, jax.tree.map(jnp.ones_like, params))
    assert report.limiting["name"] == "kernel"
    assert report.limiting["grad_norm"] == pytest.approx(300**0.5)


def test_paths_stay_text():
    report = gradtx.layer_report({AWKWARD: 1.0}, {AWKWARD: 1.0})
    assert "<img" not in report._repr_html_() and "&lt;img src=x&gt;&amp;" in report._repr_html_()
    assert "\x1b" not in str(report)
    name = AWKWARD[:-1]  # as mathematics, it would fail to parse
    left, right = Figure().subplots(1, 2)
    gradtx.plot.layer_ratios(gradtx.layer_report({name: 1.0}, {name: 1.0}), left)
    gradtx.plot.schedules({name: gradtx.constant_schedule(1.0)}, 10, right)
    left.figure.savefig(io.BytesIO())
    assert right.get_legend().get_texts()[0].get_text() == name


def test_the_plots_show_the_data():
    first, second = Figure().subplots(1, 2)
    gradtx.plot.layer_ratios(gradtx.layer_report(PARAMS, GRADS, stacked="blocks"), first)
    (dots,) = first.collections
    assert dots.get_offsets().tolist() == [[None, None], [5, 1], [0.5, 2]]
    assert [red > blue for red, _, blue, _ in dots.get_facecolors()] == [False, False, True]
    gradtx.plot.noise_scale([jnp.array(3.0), np.inf, 9.0], [2, 2, 4], second)
    drawn = [line.get_ydata() for line in second.lines]
    np.testing.assert_array_equal(drawn, [[3, np.nan, 9], [2, 2, 4]])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[plot\]"):
        gradtx.plot.noise_scale([1.0])
