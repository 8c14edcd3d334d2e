import os
import pathlib
import re

import matplotlib.image
import numpy as np
import pandas as pd
import pytest

from benchmarks import skab
from gaussjax.examples.anomaly import detector, recordings, report
from gaussjax.examples.anomaly.__main__ import main

from .helpers import KEY

pytestmark = pytest.mark.usefixtures("default_promotion")
CLEAN = "time,flow,heat\n2024-05-01 10:00,1.5,20\n2024-05-01 10:01,,21.25\n2024-05-01 10:02,-3,0\n"


def test_the_rig_s_faults_are_found_and_named(tmp_path, capsys):
    main(["--output", str(tmp_path)])
    assert "simulated" in capsys.readouterr().out
    scores = pd.read_csv(tmp_path / "rig-scores.csv", index_col="row")
    assert set(scores.sensor.loc[615:750]) == {"flow"}
    assert (scores.sensor.loc[915:1000] == "vibration").mean() > 0.9
    assert not scores.alarm.loc[[*range(1, 601), *range(771, 901), *range(1021, 1201)]].any()
    # The last reading alone leaves 0.06, so the network has learned the cycle.
    assert 0.02 < scores["stddev: current"].loc[30:600].median() < 0.045
    assert matplotlib.image.imread(tmp_path / "rig-scores.png").std() > 0.05


def test_scores_ignore_later_rows_and_units_and_survive_odd_sensors():
    readings = recordings.simulate(1).sensors.to_numpy().copy()
    readings[:, 1], readings[1::2, 2] = 7, np.nan
    changed = readings * [1e9, 1, 1e-9, 1, 1] + [1e12, 0, 0, 0, 0]
    changed[500, 1], changed[550, 3] = 7.1, 1e300
    before, after = (detector.detect(KEY, x, 400) for x in (readings, changed))
    np.testing.assert_allclose(after.drops[:500], before.drops[:500], atol=0.02)
    assert np.isfinite(after.drops).all()
    assert after.alarm[[499, 500, 549, 550]].tolist() == [False, True, False, True]
    assert after.drops[[500, 550]].argmax(1).tolist() == [1, 3]


def test_a_glitch_in_the_normal_rows_blinds_nothing_and_each_culprit_is_named():
    recording = recordings.simulate(3)
    recording.sensors.loc[[100, 700], "temperature"] = -9999
    recording.sensors.loc[1000:, "pressure"] = np.nan
    scores = detector.detect(KEY, recording.sensors.to_numpy(), 400)
    lines = list(report.describe(recording, scores))
    assert re.match(r"  Rows 60\d-.*: flow, then temperature", lines[1])
    assert lines[-1].startswith("pressure has no readings after row")


def test_only_a_clock_is_taken_for_time(tmp_path):
    text = "ts;Leak index;T;flow (l,min)\n17;0;3;1,234\n18;0;2;2,500\n19;1;1;3,125\n"
    (tmp_path / "a.csv").write_text(text)
    recording = recordings.read(tmp_path / "a.csv")
    assert list(recording.times) == ["ts"]
    np.testing.assert_array_equal(recording.sensors, [[0, 3, 1.234], [0, 2, 2.5], [1, 1, 3.125]])


def test_names_stay_text_and_results_do_not_collide(tmp_path):
    table = recordings.simulate(2).sensors.rename(columns={"flow": "=flow $\\oops$"})
    files = [tmp_path / folder / "run.csv" for folder in "ab"]
    for file in files:
        file.parent.mkdir()
        table.to_csv(file)
    main([*map(str, files), "--output", str(tmp_path / "new")])
    for name in ("1-run-scores.csv", "2-run-scores.csv"):
        assert pd.read_csv(tmp_path / "new" / name).sensor[700] == "'=flow $\\oops$"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("20\n", "20\n  \n").replace("-3", "−3"),
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        "\n" + CLEAN.replace(",,", ", NaN ,").replace("\n", ",\n") + ",,,\n\n",
        CLEAN.replace("2024-05-01 10:0", "17").replace("time", "Time (s)"),
        CLEAN.replace("2024-05-01", "1.5.2024").replace("time", "Zeit"),
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    recording = recordings.read(tmp_path / "a.csv")
    assert list(recording.sensors) == ["flow", "heat"]
    assert recording.times.shape == (3, 1)
    np.testing.assert_array_equal(recording.sensors, [[1.5, 20], [np.nan, 21.25], [-3, 0]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("21.25", "hot"), "Column 'heat', line 3: 'hot'"),
        (CLEAN.replace("21.25", "inf"), "Column 'heat', line 3: 'inf'"),
        (CLEAN.replace("21.25", '"1,234"'), "Column 'heat', line 3: '1,234'"),
        ("state,flow\non,1\noff,2\n", "Column 'state', line 2: 'on'"),
        (CLEAN.replace(",-3", ""), "Line 4 has fewer cells"),
        (CLEAN + "Total,-1.5,41.25\n", "Column 'time', line 5: 'Total'"),
        ("a;b\n1 234 567;1\n", "Column 'a', line 2: '1 234 567'"),
        ("Pump 7\n" + CLEAN, "first line must name"),
        (CLEAN.partition("\n")[2], "first line must name"),
        (CLEAN.replace("heat", "flow"), "Two columns are named 'flow'"),
        (CLEAN.replace("10:00", "10:09").replace("10:01", "10:08"), "runs backward"),
        ("Zeit;a\n15.03.2020 10:02;1\n15.03.2020 10:01;2\n", "runs backward"),
        ("time;a\n0;12.05.2020\n1;13.05.2020\n", "Column 'a', line 2"),
        ("1e-3,nan\n2e-3,1\n", "first line must name"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "empty"),
        (",,\n", "empty"),
        ("time,flow\n", "no sensor readings"),
        (CLEAN, "Lower --normal-rows"),
        ("a,b\n" + "1,\n" * 500, "Column 'b' has 0 readings"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_a_bad_file_is_refused_with_its_cause(content, message, tmp_path, capsys):
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SystemExit):
        main([str(tmp_path / "a.csv"), "--output", str(tmp_path)])
    assert message in capsys.readouterr().err


@pytest.mark.skipif("GAUSSJAX_DATA" not in os.environ, reason="GAUSSJAX_DATA does not name SKAB")
def test_the_published_t_squared_row():
    files = skab.load(pathlib.Path(os.environ["GAUSSJAX_DATA"]), ["valve1", "valve2", "other"])
    counts = sum(skab.confusion(skab.t_squared(readings), labels) for readings, labels in files)
    assert counts.tolist() == [7331, 2119, 5440, 8911]
