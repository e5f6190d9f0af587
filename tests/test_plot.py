"""What the pictures show, read back from their artists."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

from rl_plugins import plot
from rl_plugins.modules import OptionReport


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def band(ax, x):
    points = ax.collections[0].get_paths()[0].vertices
    return sorted(set(points[points[:, 0] == x, 1]))


def test_learning_curves_give_students_interval_over_the_shared_steps(tmp_path):
    np.savez(tmp_path / "evaluations", timesteps=[0, 10, 30], results=[[2, 4], [5, 7], [9, 9]])
    seeds = [([0, 20], [1, 7]), ([10, 0], [5, 2]), tmp_path]
    (ax,) = plot.learning_curves({"three": seeds, "one": seeds[:1]}).axes
    assert ax.lines[0].get_xydata().tolist() == [[0, 2], [10, 5]]
    assert band(ax, 10) == pytest.approx([5 - 4.303 / 3**0.5, 5 + 4.303 / 3**0.5], abs=1e-3)
    assert len(ax.collections) == 1


def test_a_long_run_is_averaged_in_windows():
    (ax,) = plot.learning_curves({"a": [(range(8), [0, 2, 0, 2, 4, 6, 4, 6])]}, points=2).axes
    assert ax.lines[0].get_xydata().tolist() == [[1.5, 1], [5.5, 5]]


def test_adaptation_curve_averages_over_tasks():
    figure, ax = plt.subplots()
    assert plot.adaptation_curve([[-9, -4, -1], [-7, -2, -1]], confidence=0.5, ax=ax) is figure
    assert ax.lines[0].get_xydata().tolist() == [[1, -8], [2, -3], [3, -1]]
    assert band(ax, 1) == pytest.approx([-9, -7])


def test_option_timeline_has_a_bar_for_each_run():
    (ax,) = plot.option_timeline([0, 0, 2, 2, 2, 0], [1, 0, 0, 0, 1, 0]).axes
    assert [(bar.get_x(), bar.get_width(), round(bar.get_center()[1])) for bar in ax.patches] == [
        (0, 2, 0),
        (2, 3, 2),
        (5, 1, 0),
    ]
    assert [line.get_xdata()[0] for line in ax.lines] == [0, 4]


def test_option_maps_put_each_cell_in_its_place():
    figure = plot.option_maps([[0, 0], [1, 1]], [[3, 1], [0, 4]], [[0.1, 0.2], [0.3, 0.4]], [[0, 1], [2, 3]])
    acts, ends = figure.axes[1], figure.axes[3]
    assert acts.images[0].get_array().tolist() == [[0.25, 1], [None, None]]
    assert ends.images[0].get_array().tolist() == [[0.2, 0.4], [None, None]]
    assert [(text.get_position(), text.get_text()) for text in acts.texts] == [((0, 0), "↓"), ((1, 0), "→")]


def test_q_bounds_are_sorted_together():
    (ax,) = plot.q_bounds([[4, 0]], [[5, 6]], [[7, 8]], truth=[[3, 1]]).axes
    assert [line.get_ydata().tolist() for line in ax.lines] == [[6, 5], [1, 3]] and band(ax, 0) == [0, 8]


def test_each_run_is_a_point_of_violations_against_return():
    (ax,) = plot.violations_against_return({"a": [[0, 5], [90, 7]], "b": [[3, 1]]}).axes
    assert [x.get_offsets().tolist() for x in ax.collections] == [[[5, 0], [7, 90]], [[1, 3]]]
    assert plot.violations_against_return({"a": [[0, 5]]}).axes[0].get_ylim() == (0, 10)


def test_adaptation_paths_draw_each_path():
    (ax,) = plot.adaptation_paths([[[0, 0], [1, 2]], [[0, 0], [3, 4]]], [5, 6]).axes
    assert [line.get_xydata().tolist()[-1] for line in ax.lines[:3]] == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.adaptation_curve([1, 2, 3]), r"shape \[task, episode\], got \[3\]"),
        (lambda: plot.learning_curves({"a": ([0, 1, 2], [1, 2, 3])}), r"a pair \(steps, values\)"),
        (lambda: plot.learning_curves({"a": [([0], [1]), ([5], [1])]}), "share no range"),
        (lambda: plot.learning_curves({"a": []}), "needs a list of runs"),
        (lambda: plot.q_bounds([1], [1, 2], [1, 2]), "Each bound"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_folder_without_evaluations_is_left_out(tmp_path):
    with pytest.warns(UserWarning, match="left out"):
        figure = plot.learning_curves({"a": [tmp_path, ([0, 1], [2.0, 3.0])]})
    assert figure.axes[0].lines[0].get_ydata().tolist() == [2, 3]
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="eval-freq"):
        plot.learning_curves({"a": [tmp_path]})


def test_any_number_of_options_with_names_and_where_they_may_start():
    walls, n = np.array([[True, False, False]]), 10
    policy, may_start = np.eye(5)[np.full((2, n), 4)], np.array([[True] * n, [False] * n])
    report = OptionReport(np.arange(2.0 * n).reshape(2, n), np.zeros((2, n)), policy, may_start)
    figure = plot.option_report(walls, report, names=list("abcdefghij"), symbols="vwxyz")
    (last,) = (ax for ax in figure.axes if ax.get_title() == "j")
    assert [(text.get_text(), text.get_position()) for text in last.texts] == [("z", (1, 0))]
    assert last.images[0].get_clim() == (0, 9) and last.images[0].get_array()[0, 1] == 9
    with pytest.raises(ValueError, match="Action 4 has no symbol"):
        plot.option_report(walls, report)
    (ax,) = plot.option_timeline([0, 0, 2, 3], names=["a", "b"]).axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b", "single actions"]
    assert [bar.get_width() for bar in ax.patches] == [2, 2]
