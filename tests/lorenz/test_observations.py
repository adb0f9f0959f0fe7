"""Tables of observations: reading them, assimilating them, and learning from them."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lightning_tasks as lt
from lightning_tasks.datamodules import ObservedLorenzDataModule
from lightning_tasks.datamodules.lorenz.observations import Observations
from lightning_tasks.datamodules.lorenz.readings import read_readings
from lightning_tasks.lorenz import Ensemble
from tests.lorenz.support import QUICK_OBSERVED, on_file
from tests.support import as_options

ROWS = [("0.2", "3", "1.5", "1"), ("0.085", "0", "2.5", "0.5"), ("0.2", "3", "4.5", "1"), ("0.15", "1", "", "")]


def read(text, layout=None, sigma=None, path=Path("o.csv")):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    layout = layout or Ensemble().layout
    return Observations.of(read_readings(path, layout), layout, sigma)


@given(
    separator=st.sampled_from([",", ";", "\t"]),
    order=st.permutations(range(4)),
    header=st.sampled_from([("time", "site", "value", "error"), ("Time (s)", "STATION", "Obs", "Sigma")]),
    title=st.sampled_from([[], ["My observations", ""]]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path_factory, separator, order, header, title, encoding):
    lines = [separator.join(row[n].replace(".", ".,"[separator == ";"]) for n in order) for row in (header, *ROWS)]
    text = "\r\n".join([*title, *lines[:2], separator * 3, *lines[2:], ""])
    found = read(text.encode(encoding), path=tmp_path_factory.mktemp("table") / "o.csv")
    assert found.sites.tolist() == [0, 3] and found.clock.start == pytest.approx(0.05)
    assert found.values.tolist() == [[2.5, 0], [0, 0], [0, 3]] and found.lag[0, 0] == pytest.approx(0.3)
    assert found.sigma == pytest.approx(np.array([[0.5, np.inf], [np.inf, np.inf], [np.inf, 0.5**0.5]]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.1,2,3.5,1\n", "no header that names a time and a value"),
        ("time,site,value,error\n", "holds no observation"),
        ("time,value,error\n0.1,3.5,1\n", "does not say where"),
        ("time,site,value\n0.1,2,3.5\n", "does not give each value's error"),
        ("time,site,value,error\n0.1,40,3.5,1\n", "site '40' is not one of the model's"),
        ("time,site,value,error\n0.1,1.5,3.5,1\n", "site '1.5' is not one"),
        ("time,site,value,error\n0.1,1,3.5,0\n", "an error of 0"),
        ("time,site,value,error\n0.1,1,x,1\n", "line 2, column 3 is 'x'"),
        ("time,site,value,error\n0.1,1,3.5,1\n0.2,1,-999,1\n", "-999, which is a fill value"),
        ("time,site,value,error\n2020-01-01,1,3.5,1\n", "not of the model's kind"),
        ("time,site,value,error\n1/2/2020,1,3.5,1\n", "dates as 2019-03-01T12:00"),
        ("time,site,value,error\n0,1,3.5,1\n1e9,1,3.5,1\n", "in the model's units"),
    ],
)
def test_a_bad_table_is_named(text, message):
    with pytest.raises(lt.InputError, match=rf"o\.csv.*{message}"):
        read(text)


def test_irregular_times_are_assimilated_from_the_climate_on(command):
    fine, draws = Ensemble(snapshot_steps=1).attractor(1, 501)[0], np.random.default_rng(0)
    steps, sites = draws.integers(1, 501, 3000), draws.integers(40, size=3000)
    rows = np.stack([steps / 100, sites, fine[steps, sites] + 0.1 * draws.normal(size=3000)], axis=1)
    np.savetxt("o.csv", rows, "%g", ",", header="time,site,value", comments="")
    command("lorenz", "assimilate", "--physical", "--observations=o.csv", "--obs-sigma=0.1", "--method=letkf")
    found = np.load("analysis/analysis.npz")
    # Taken at the nearest snapshot, an observation would be 0.25 off.
    assert found["time"] == pytest.approx(np.arange(1, 101) / 20) and np.std(found["x"][50:] - fine[255::5]) < 0.06

    guess = {"background": fine[0], "b_inverse": np.eye(40) * 100}
    for method in ("lbfgs", "ienks"):
        told = lt.assimilate(problem=guess, observations="o.csv", obs_sigma=0.1, cycles=5, method=method)
        assert np.std(told.x[-1] - fine[25]) < 0.15


def test_a_twins_table_trains_a_surrogate_that_then_assimilates_it(command):
    twin = ["--physical", "--method=etkf", "--cycles=40", "--obs-every=1", "--obs-fraction=0.5", "--data.sites=6"]
    command("lorenz", "assimilate", *twin)
    table = "analysis/twin-observations.csv"
    options = as_options(on_file(QUICK_OBSERVED, table) | {"trainer.max_steps": 2})
    assert (
        "observations of 50% of 1 series" in command("fit", "--config=lorenz-observed.yaml", *options, "--name=a").out
    )
    printed = command("lorenz", "assimilate", "--from=runs/a", f"--observations={table}", "--cycles=20").out
    assert "20 cycles of 24 members" in printed
    for words in (["lorenz", "forecast"], ["predict"]):
        assert "leaves gaps" in command(*words, "--from=runs/a", expect=2).err


def test_named_stations_and_dates():
    rows = [f"2020-01-01T{hour:02}:00,{name},{hour % 3}.5,1" for hour in range(20) for name in ("Cork", "Sligo")]
    Path("o.csv").write_text("\n".join(["date,station,value,error", *rows[:7], *rows[8:]]))
    data = ObservedLorenzDataModule("o.csv", rollout=1, val_fraction=0)
    layout, (values, weights, _) = data.trajectories("fit").layout, data.series("fit")[0].unbind(1)
    assert list(layout.variables) == ["Cork", "Sligo"] and layout.clock.step == 3600
    assert (weights == 0).nonzero().tolist() == [[3, 1]] and values[:3, 0].tolist() == [0.5, 1.5, 2.5]
    assert read("time,site,value,error\n2020-01-01T03:00+01:00,sligo,1,1\n", layout).sites.tolist() == [1]
    assert read("time,Sligo,Cork\n2020-01-01T03:00,1.5,\n2020-01-01T04:00,,2.5", layout, 1).values.tolist() == [
        [0, 1.5],
        [2.5, 0],
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([f"{n},{1 + n % 5}" for n in range(50)], "run from 1 to 5. Number a ring's from 0"),
        ([f"{n // 5 + n % 5 / 100},{n % 5}" for n in range(50)], "interval: at the usual step of o.csv, 0.01, only 6%"),
    ],
)
def test_a_table_that_leaves_its_grid_or_its_step_in_doubt(rows, message):
    Path("o.csv").write_text("time,site,value" + "".join(f"\n{row},1.5" for row in rows))
    with pytest.raises(lt.InputError, match=message):
        ObservedLorenzDataModule("o.csv", obs_sigma=1).trajectories("fit")


@pytest.mark.parametrize(
    ("header", "time", "expected"),
    [
        ("time", lambda day: str(day.astype(int)), lambda days: days.astype(int)),
        ("time", str, None),
        ("date", lambda day: f"{day.item():%d/%m/%Y}", None),
        ("Yr;Mo;Dy", lambda day: f"{day.item():%y;%m;%d}", None),
    ],
)
def test_a_table_of_several_blocks_is_understood_as_a_whole(monkeypatch, header, time, expected):
    """The century turns, the decimal comma shows and the ids stop being numbers only after the first block."""
    monkeypatch.setattr("lightning_tasks.datamodules.tables._CELLS_IN_A_BLOCK", 1)
    days = np.datetime64("1999-01-01") + np.arange(600)
    rows = [f"{time(day)};{'07' if n < 400 else 'x'};{'1,500' if n < 400 else '1,5'}" for n, day in enumerate(days)]
    Path("o.csv").write_text("\n".join([f"{header};id;value", *rows[:300], f"{time(days[0])};07;", *rows[300:]]))
    found = read_readings(Path("o.csv"))
    assert np.array_equal(found.times, expected(days) if expected else days.astype("M8[s]").astype(int))
    assert set(found.values) == {1.5} and found.places["id"].tolist() == ["07"] * 400 + ["x"] * 200
