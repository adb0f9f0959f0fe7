"""SGF games as rows: KataGo's inputs exactly, the targets, and the forms that real files take."""

import math
import multiprocessing
import re
import shutil
import zipfile
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.short_runs.inputs import SAMPLE_FILES
from lightning_tasks import InputError
from lightning_tasks.datamodules import GoDataModule
from lightning_tasks.datamodules.go import arrays as npz
from lightning_tasks.datamodules.go import batches, module
from lightning_tasks.datamodules.go.sgf import conversion, index
from lightning_tasks.datamodules.go.sgf.board import PASS, Grid, points_of
from lightning_tasks.datamodules.go.sgf.game_rows import Replay, as_planes, game_rows, metadata_rows
from lightning_tasks.datamodules.go.sgf.games import BadGame, Game, read_game
from lightning_tasks.datamodules.go.sgf.records import contents_of, read_games
from lightning_tasks.datamodules.go.sgf.rules import RULES
from lightning_tasks.datamodules.go.sgf.syntax import games_in
from tests.go.support import V117

GAMES = V117 / "sgf"


def game_of(text):
    (nodes,) = games_in(text)
    return read_game(nodes)


def in_file(path):
    return [game for record in contents_of(Path(path)) for game in read_games(*record, None)]


def named(game, points):
    grid = Grid(game.width, game.height)
    return ["".join(chr(97 + number) for number in grid.place(point)) for point in points_of(points)]


def moves_of(game):
    return " ".join("BW"[is_white] + "".join(named(game, move)) for is_white, move in game.moves)


def inputs_of(game, edge):
    replay = Replay(game)
    planes = as_planes(replay.grid, replay.planes(), edge)
    return np.packbits(planes.reshape(len(planes), 22, -1), axis=2), replay.global_inputs()


def all_rows(folder):
    files = [np.load(path) for path in sorted(Path(folder).glob("*.npz"))]
    return {name: np.concatenate([file[name] for file in files]) for name in files[0].files}


@pytest.mark.parametrize("name", ["ogs", "kgs", "aga", "fox"])
def test_the_inputs_are_katagos(name):
    (game,), expected = in_file(GAMES / f"{name}.sgf"), np.load(GAMES / f"{name}.npz")
    planes, global_inputs = inputs_of(game, 19)
    np.testing.assert_array_equal(planes, expected[npz.PLANES])
    np.testing.assert_allclose(global_inputs, expected[npz.GLOBALS], rtol=0, atol=1e-6)
    assert [is_white for is_white, _ in game.moves] == expected["white_to_move"].tolist()


@pytest.mark.slow
@pytest.mark.reference
def test_and_so_are_those_of_self_play_under_any_rules(reference):
    (records,) = reference.glob("go-pipeline/selfplay-9x9/*/sgfs/*.sgfs")
    inputs = {}
    for line in records.read_text().splitlines():
        if not re.search(r"button|AREAtax(SEKI|ALL)", line):
            inputs[int(re.search(r"gameHash=(\w+)", line)[1], 16) % 2**44] = inputs_of(game_of(line), 9)
    rows, compared = all_rows(records.parent.parent / "tdata"), 0
    for planes, global_inputs, columns in zip(
        rows[npz.PLANES], rows[npz.GLOBALS], rows[npz.GLOBAL_TARGETS], strict=True
    ):
        game, turn = inputs.get(int(columns[41]) + (int(columns[42]) << 22)), int(columns[51])
        if game and columns[55] == 0 and columns[62] == 1 and not global_inputs[12]:  # no side position or clean-up
            np.testing.assert_array_equal(game[0][turn], planes)
            # Self-play may shift a whole komi by what a draw is worth, which no record has.
            known = [n for n in range(19) if n not in (5, 18) or 40 * global_inputs[5] % 1 == 0]
            np.testing.assert_allclose(game[1][turn, known], global_inputs[known], rtol=0, atol=1e-6)
            compared += 1
    assert compared == 12_315


def test_the_targets():
    moves = ";B[aa];W[bb];B[];W[cc];B[dd];W[ab];B[ee];W[ba];B[ce];W[ec]"
    rows, cut_short = game_rows(game_of(f"(;SZ[5]RE[W+R]{moves})"), 6)
    columns, policy = rows[npz.GLOBAL_TARGETS], rows[npz.POLICY_TARGETS]
    assert cut_short is None and columns[:, 51].tolist() == [0, 1, 4, 5, 6, 7, 8, 9]
    assert policy[:, 0].argmax(1).tolist() == [0, 7, 21, 6, 28, 1, 26, 16] and (policy[:, 0].sum(1) == 1).all()
    assert columns[:, 28].tolist() == [1, 0, 1, 1, 1, 1, 1, 0] and policy[[1, 7], 1].all() and policy[0, 1, 7] == 1
    assert columns[:, :20].tolist() == [[0, 1, 0, 0] * 5, [1, 0, 0, 0] * 5] * 4
    assert (columns[:, [24, 25, 26, 33]] == 1).all() and not columns[:, [27, 29, 34, 35]].any()
    assert len(np.unique(columns[:, 41:47], axis=0)) == 1 and (rows[npz.SCORE_TARGETS][:, 95:97] == 50).all()
    near, far = rows[npz.BOARD_TARGETS][0, 2:4]
    assert (near[0, 0], near[0, 1], near[4, 4], near[4, 2], far[4, 2], far[2, 4]) == (0, -1, 1, 0, 1, -1)
    assert (rows[npz.BOARD_TARGETS][3, 3] == -far).all() and not rows[npz.BOARD_TARGETS][:, [0, 1, 4]].any()


@pytest.mark.parametrize(
    ("header", "rules", "komi"),
    [
        *[(f"RU[{name}]", "japanese", 6.5) for name in ("Japanese", "KOREAN", "unheard of", "")],
        *[(f"RU[{name}]", "aga", 7.5) for name in ("AGA", "bga", "French")],
        *[(f"RU[{name}]", "ing", 7.5) for name in ("Tromp-Taylor", "Tromp Taylor", "Ing", "GOE")],
        *[("RU[NZ]", "nz", 7), ("RU[Chinese]", "chinese", 7.5), ("KM[7.5]", "chinese", 7.5)],
        *[(f"KM[{text}]", "japanese", 5.5) for text in ("275", "550", "2.75", "5,5", " 5.50 ")],
        *[("KM[325]", "japanese", 6.5), ("KM[650]", "japanese", 6.5), ("KM[350]", "japanese", 7)],
        *[("KM[700]", "japanese", 7), ("KM[750]", "chinese", 7.5), ("KM[3.75]", "chinese", 7.5)],
        ("KM[0]HA[0]RU[Japanese]AP[GNU Go]AP[foxwq]", "japanese", 6.5),
        ("KM[0]HA[0]RU[Japanese]", "japanese", 0),
        ("KM[0]RU[Japanese]AP[GNU Go:3.8]", "japanese", 0),
        ("KM[0]RU[Japanese]AP[GNU Go:3.8]TC[3]TT[30]", "japanese", 6.5),
        *[("KM[450]AP[foxwq]", "japanese", 4.5), ("KM[50]AP[foxwq]", "japanese", 0.5), ("KM[50]", "japanese", 50)],
        *[(f"RU[{name}]KM[7]", "chinese", 7) for name in ("Chinese rules", "中国规则", "cn")],
        *[("RU[Japanese (1989)]KM[7.5]", "japanese", 7.5), ("SZ[19];KM[0.5]RU[Chinese]", "chinese", 0.5)],
        ("KM[375]HA[1]RU[Chinese]AP[foxwq]", "chinese", 0),
        ("AB[aa][bb][cc]", "japanese", 0.5),
        ("AB[aa][bb][cc]RU[Chinese]", "chinese", 3.5),
        ("AB[aa][bb][cc]RU[AGA]KM[0]", "aga", 2),
        ("AB[aa][bb][cc]AW[dd]RU[Chinese]KM[1]", "chinese", 1),
    ],
)
def test_rules_and_komi(header, rules, komi):
    game = game_of(f"(;{header};W[pp])")
    assert (game.rules, game.komi, game.width, game.height) == (RULES[rules], komi, 19, 19)


@pytest.mark.parametrize(
    ("text", "black", "moves"),
    [
        ("(;HA[2]AB[dp][pd];W[pp])", "pd dp", "Wpp"),
        ("(;HA[2];AB[dp][pd];W[pp])", "pd dp", "Wpp"),
        ("(;HA[2];B[dp];B[pd];W[pp])", "pd dp", "Wpp"),
        ("(;;B[dp];W[];B[pd];W[tt];B[dd];W[pp];B[cc])", "dd pd dp", "Wpp Bcc"),
        ("(;AB[aa:bc];AE[ab];B[pp])", "aa ba bb ac bc", "Bpp"),
        ("(;AP[foxwq]HA[3];W[pp])", "dd pd dp", "Wpp"),
        ("(;AP[foxwq]HA[6]DT[2019-01-01];W[cc])", "dd pd dj pj dp pp", "Wcc"),
        ("(;AP[foxwq]HA[7]DT[2017-01-01];W[cc])", "dd jd pd jj dp jp pp", "Wcc"),
        ("(;;B[aa];W[bb];AB[cc];B[dd])", "", "Baa Wbb"),
        (
            "From: a mail (of course)\n( ;GaMe[1]AddBlack[aa] [bb];;White[cc];C[\\];B[zz\\]\\\\]B[dd])",
            "aa bb",
            "Wcc Bdd",
        ),
        ("(;;B[aa](;W[bb])(;W[cc];B[dd])(;W[ee];B[ff]))", "", "Baa Wbb"),
        ("(;;B[aa](;W[bb](;B[cc]BL[9])(;B[dd]BL[7];W[ee]))(;W[ff];B[gg];W[hh];B[ii]))", "", "Baa Wbb Bdd Wee"),
        (";GM[1]SZ[9];B[aa](;W[bb])(;W[cc];B[dd]))", "", "Baa Wbb"),
        ("(GM[1]SZ[9];B[aa](;W[bb])(;W[cc];B[dd]))", "", "Baa Wbb"),
        (";GM[1]SZ[9];B[aa];W[bb]\n", "", "Baa Wbb"),
        ("(;SZ[9];B[aa](;W[bb]))(;W[cc];B[dd]))", "", "Baa Wbb"),
        ("(;AP[GNU Go:3.8]TC[3]TT[30]HA[2];W[pp])", "pd dp", "Wpp"),
        ("(;;B[aa];W[bb];B[];W[tt];B[cc])", "", "Baa Wbb B W"),
        ("(;AB[pd][dp];W[pp];W[cf];B[fc])", "pd dp", "Wpp B Wcf Bfc"),
        ("(;SZ[21];B[aa];W[tt])", "", "Baa Wtt"),
        ("(;SZ[13:9];B[mi])", "", "Bmi"),
    ],
)
def test_stones_and_moves(text, black, moves):
    game = game_of(text)
    assert (" ".join(named(game, game.black)), moves_of(game)) == (black, moves)


@pytest.mark.parametrize(
    ("results", "score"),
    [("B+R|B+Resign|b+|B+0.75", 0), ("W+3.5", 1), ("0|Draw|Jigo", 0.5), ("W+T|W+Time|B+F|Void|?|", None)],
)
def test_results(results, score):
    for result in results.split("|"):
        columns = game_rows(game_of(f"(;SZ[5]RE[{result}];W[aa])"), 5)[0][npz.GLOBAL_TARGETS]
        assert (columns[0, 0], columns[0, 35]) == ((0.5, 1) if score is None else (score, 0)), result


KO = "AB[ba][ab][bc]AW[ca][db][cc][bb]"


@pytest.mark.parametrize(
    "rest",
    [";B[aa];W[aa]", ";B[aa];W[fa]", ";B[aa];W[a]", f"{KO};B[cb];W[bb]", "AB[ba];B[ab];W[aa]", ";W[aa];W[]"],
    ids=["occupied", "off the board", "malformed", "ko", "suicide", "passes out of turn"],
)
def test_the_rows_before_an_illegal_move_are_kept_without_a_value(rest):
    rows, cut_short = game_rows(game_of(f"(;SZ[5]RE[B+R]{rest};B[ee])"), 5)
    assert cut_short == "an illegal move" and rows[npz.GLOBAL_TARGETS][:, 35].tolist() == [1]


def test_a_breach_of_superko_is_marked_and_played_through():
    game = game_of("(;SZ[2]RU[Tromp-Taylor];B[aa];W[bb];B[ab];W[ba];B[aa];W[ab];B[aa];W[bb])")
    replay = Replay(game)
    assert len(replay.moves) == 8 and [named(game, planes[6]) for planes in replay.planes()][5:7] == [[], ["aa"]]


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *[
            ("gbk", "王鳿"),
            ("gbk", "乗客和棋手"),
            ("shift_jis", "田中の能"),
            ("shift_jis", "ゾロの評判"),
            ("cp1252", "Zoë"),
        ],
        *[("utf-8-sig", "柯洁"), ("utf-16", "柯洁")],
    ],
)
def test_encodings_whatever_the_file_says(encoding, name):
    Path("a.sgf").write_bytes(f"(;CA[ISO-8859-1]PB[{name}]SZ[9]PW[{name}]KM[5];B[aa];W[bb])".encode(encoding))
    (game,) = in_file("a.sgf")
    assert (game.width, game.komi, moves_of(game)) == (9, 5, "Baa Wbb")


@pytest.mark.parametrize(("encoding", "name"), [("EUC-KR", "이세돌"), ("Big5", "周俊勳"), ("GBK", "柯洁")])
def test_a_player_is_found_by_name(command, encoding, name):
    Path("a.sgf").write_bytes(f"(;CA[{encoding}]PB[{name}];B[aa];W[cc];B[dd])".encode(encoding))
    out = command("go", "sgf", "a.sgf", "--out-dir=rows", f"--player={name}", "--num-processes=1").out
    assert "Wrote 2 rows" in out


@given(st.text(st.characters(min_codepoint=0x4E00, max_codepoint=0x9FA5), min_size=1, max_size=4), st.data())
def test_a_damaged_byte_stays_in_its_name(name, data):
    hurt = bytearray(name.encode())
    hurt[data.draw(st.integers(0, len(hurt) - 1))] = ord("?")
    rest = "]PB[白石青]BR[9段]WR[P9段]KM[750]RE[B+R];B[aa];W[bb]C[".encode() + data.draw(
        st.sampled_from([b"", "黑超时".encode("gbk")])
    )
    Path("a.sgf").write_bytes(b"(;PW[" + hurt + rest + b"])")
    (game,) = in_file("a.sgf")
    assert (game.root["PB"], game.komi, game.white_score, moves_of(game)) == (["白石青"], 7.5, 0, "Baa Wbb")


def test_a_player_whose_name_fox_has_damaged_is_found(command):
    Path("a.sgf").write_bytes("(;PB[李维清]BR[P9段];B[aa];W[cc])".encode().replace(b"\x9d", b"?"))
    assert "Wrote 1 rows" in command("go", "sgf", "a.sgf", "--out-dir=r", "--player=李维清", "--num-processes=1").out


def test_the_branches_of_a_damaged_game_are_no_games():
    text = "(;SZ[9];B[aa]?(;C[a review];W[bb])(;W[cc]))(;SZ[5];B[dd])"
    assert [nodes and nodes[0] for nodes in games_in(text)] == [None, {"SZ": ["5"]}]


def test_a_file_of_another_kind_is_named(command):
    Path("a.sgf").write_bytes(b"%PDF-1.4 made up")
    assert "in the PDF format" in command("go", "sgf", "a.sgf", "--out-dir=a", "--num-processes=1", expect=2).err
    Path("a.7z").write_bytes(b"7z\xbc\xaf\x27\x1c\0\4")
    assert "in the 7Z format" in command("go", "sgf", "a.7z", "--out-dir=a", expect=2).err


def test_metadata():
    (kgs,), (fox,), (ogs,) = (in_file(GAMES / f"{name}.sgf") for name in ("kgs", "fox", "ogs"))
    black, white = metadata_rows(kgs)
    assert [row[part].sum() for row in (black, white) for part in (slice(6, 40), slice(40, 74))] == [13, 9, 9, 13]
    clock = [
        0.4 * (math.log(1560) - 6.5),
        0.3 * (math.log(25) - 3),
        0.5 * (math.log(2) - 1.5),
        0.25 * (math.log(27) - 1.5),
    ]
    assert black[74:87].tolist() == pytest.approx([0.5, 0, 0, 0, 0, 0, 1, 0, *clock, 0])
    assert black[88] == pytest.approx(
        math.sin(2 * math.pi * (date(2025, 11, 30) - date(1970, 1, 1)).days / 7), abs=1e-6
    )
    black = metadata_rows(fox)[0]
    assert (black[6:40].sum(), black[40:74].sum(), black[79], black[151:].argmax()) == (7, 11, 1, 3)
    assert metadata_rows(ogs)[0][[74, 79]].tolist() == [0, 1]
    black = metadata_rows(game_of("(;BR[5p]PC[The KGS Go Server];B[aa])"))[0]
    assert black[:8].tolist() == [1, 1, 0, 0, 0, 1, 1, 0] and black[75] == black[153] == 1


BAD = {
    "not valid SGF": "(;B[aa];W)",
    "not a game of Go": "(;GM[3];B[aa])",
    "unusable board size": "(;SZ[52];B[aa])",
    "board larger than 19x19": "(;SZ[21];B[aa])",
    "unusable komi": "(;KM[6.3];B[aa])",
    "handicap stones not given": "(;HA[4];W[aa])",
    "impossible setup": "(;SZ[2]AB[aa:bb];W[aa])",
    "no moves": "(;AB[aa])",
    "a duplicate": "(;PB[someone else];B[aa];W[bb])",
    "more than 5,000 moves": f"(;{';B[aa];W[bb]' * 2501})",
    "a button, or area scoring with a tax": "(;RU[koSIMPLEscoreAREAtaxALLsui0];B[aa])",
}


def test_files_folders_and_zips_give_the_same_rows_and_bad_games_are_counted(command, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(conversion, "_ROWS_PER_FILE", 100)
    Path("games/more").mkdir(parents=True)
    shutil.copy(GAMES / "aga.sgf", "games/a.SGF")
    Path("games/b.sgfs").write_text("\n".join(["(;;B[aa];W[bb])", *BAD.values(), "(;;B[cc];W[cc])", "(;C[cut"]))
    Path("games/more/._a.sgf").write_bytes(b"\0")
    Path("games/more/picture.sgf").write_bytes(bytes(range(256)))
    with zipfile.ZipFile("games.zip", "w") as archive:
        for path in sorted(Path("games").rglob("*.*"), reverse=True):
            archive.write(path)
    Path("games/cut.zip").write_bytes(Path("games.zip").read_bytes()[:99])
    printed = command("go", "sgf", "games", "--out-dir=a", "--num-processes=2").out
    for reason in BAD:
        assert f"{1 + ('SGF' in reason)} skipped: {reason} (first in games/b.sgfs)" in printed
    assert "from 3 games" in printed and "1 cut short, without a result: an illegal move" in printed
    assert "skipped: not text" in printed and "skipped: unreadable file (first in games/cut.zip)" in printed
    command("go", "sgf", "games.zip", "--out-dir=b", "--num-processes=1")
    rows = all_rows("a")
    np.testing.assert_equal(rows, all_rows("b"))
    assert len(list(Path("a").glob("*.npz"))) == 2 and rows[npz.GLOBAL_TARGETS][-3:, 51].tolist() == [0, 1, 0]

    Path("link").symlink_to(tmp_path_factory.mktemp("empty"))
    command("go", "sgf", "games/a.SGF", "--out-dir=link", "--num-processes=1")
    assert "exists already" in command("go", "sgf", "games", "--out-dir=a", expect=2).err
    error = command("go", "sgf", "games", "--out-dir=c", "--player=nobody", "--num-processes=1", expect=2).err
    assert "--player: nobody plays none of the games in games" in error and not list(Path().glob("*c*"))
    command("go", "sgf", "games", "--out-dir=c", "--player=ONE", "--pos-len=13", "--num-processes=1")
    assert not (all_rows("c")[npz.GLOBAL_TARGETS][:, 51] % 2).any()  # White, who begins after a handicap


def test_the_data_module_converts_once_and_again_when_the_games_change(capsys):
    Path("games").mkdir()
    Path("games/a.sgfs").write_text("(;SZ[7];B[aa];W[bb])(;SZ[5];B[aa];W[cc])")

    def described(**settings):
        return GoDataModule(**{"path": "games", "batch_size": 1} | settings).check_input("fit"), capsys.readouterr().out

    first, printed = described()
    assert first.startswith("2 rows at 7x7 from games; validation on 2 rows") and "Found 4 rows" in printed
    assert described() == (first, "")
    Path("games/b.sgf").write_text("(;SZ[5];B[aa])")
    assert "Found 5 rows" in described()[1]
    assert described(val_path="games/b.sgf", pos_len=7)[0].startswith("4 rows at 7x7 from games; validation on 1 rows")
    shutil.copy(SAMPLE_FILES[0], "games")
    with pytest.raises(InputError, match=r"holds both \.npz rows, such as games.*npz, and 1 SGF"):
        described()
    Path("games/b.sgf").unlink()
    with pytest.raises(InputError, match="holds rows, which name no players"):
        described(player="one")


def test_a_wrong_player_is_told_the_names_with_the_nearest_first(command):
    names = ["Ida", "Ida", "Ida", "Shusaku", *(f"guest{number}" for number in range(40))]
    Path("a.sgfs").write_text("".join(f"(;PB[{name}]PW[Go Seigen];B[aa])" for name in names))
    error = command("go", "sgf", "a.sgfs", "--out-dir=a", "--player=shuusaku", expect=2).err
    assert "Shusaku (1 game), Go Seigen (44 games), Ida (3 games), guest0" in error and "and 13 more" in error
    error = command("fit", "--config=go.yaml", "--data.path=a.sgfs", "--data.player=seigen", expect=2).err
    assert "data.player: seigen plays none" in error and "players: Go Seigen (44 games), Ida" in error
    Path("b.sgf").write_text("(;SZ[9];B[aa])")
    assert "name no players" in command("go", "sgf", "b.sgf", "--out-dir=a", "--player=Ida", expect=2).err


@pytest.fixture
def many_files(monkeypatch):
    """Forty games of six rows, which become twenty files. The first pool has two of them."""
    monkeypatch.setattr(conversion, "_ROWS_PER_CACHED_FILE", 12)
    monkeypatch.setattr(batches, "_FIRST_POOL_ROWS", 24)
    points = [x + y for x in "abcdefghi" for y in "acegi"]
    games = ("".join(f";{'BW'[n % 2]}[{point}]" for n, point in enumerate(points[first:][:6])) for first in range(40))
    Path("games.sgfs").write_text("".join(f"(;SZ[9]{moves})" for moves in games))


def games_served(monkeypatch, cache, cores=1):
    monkeypatch.setattr(module, "available_cores", lambda: cores)
    return GoDataModule("games.sgfs", batch_size=6, shuffle_rows=100, val_fraction=0, cache_path=cache, seed=0)


def test_games_are_converted_only_as_training_reaches_them_and_each_once(many_files, monkeypatch):
    data = games_served(monkeypatch, "cache")
    assert data.check_input("fit").startswith("240 rows") and not list(Path("cache").rglob("mixed-*.npz"))
    loader = iter(data.train_dataloader())
    served = [next(loader)]
    assert len(list(Path("cache").rglob("mixed-*.npz"))) == 2
    served += loader
    conversion.Converter(pos_len=9, num_processes=1).write([Path("games.sgfs")], Path("rows"))
    whole = all_rows("rows")
    for name, rows in whole.items():
        ours = np.concatenate([batch[name] for batch in served])
        assert sorted(map(np.ndarray.tobytes, ours)) == sorted(map(np.ndarray.tobytes, rows))
    predicted = np.concatenate([batch[npz.PLANES] for batch in data.predict_dataloader()])
    np.testing.assert_array_equal(predicted, whole[npz.PLANES])
    monkeypatch.setattr(index, "game_rows", None)
    assert len(list(games_served(monkeypatch, "cache").train_dataloader())) == 40


@pytest.mark.slow
def test_the_batches_do_not_depend_on_who_has_converted_what(many_files, monkeypatch):
    expected = list(games_served(monkeypatch, "alone").train_dataloader())
    others = multiprocessing.active_children()
    loader = iter(games_served(monkeypatch, "helped", cores=3).train_dataloader())
    first = next(loader)
    for helper in {*multiprocessing.active_children()} - {*others}:
        helper.join()
    assert len(list(Path("helped").rglob("mixed-*.npz"))) == 2 + 4  # the next pool is ready
    torch.testing.assert_close([first, *loader], expected, rtol=0, atol=0)
    resumed = games_served(monkeypatch, "empty").train_dataloader()
    resumed.place(0, 25)
    torch.testing.assert_close(list(resumed), expected[25:], rtol=0, atol=0)


def test_the_held_out_games_are_those_of_their_converted_rows(many_files):
    conversion.Converter(pos_len=9, num_processes=1).write([Path("games.sgfs")], Path("rows"))
    for split in ({"val_fraction": 0.3}, {"folds": 3, "fold": 1}):
        loaders = (GoDataModule(path, **split).val_dataloader() for path in ("games.sgfs", "rows"))
        of_games, of_rows = (
            sorted(row.tobytes() for batch in loader for row in batch[npz.GLOBAL_TARGETS].numpy()) for loader in loaders
        )
        assert of_games == of_rows and 30 < len(of_rows) < 120


def test_deep_nesting_and_open_brackets():
    for text in ("(;" * 20_000, "(;C[" * 20_000, "(;" + "(;)" * 20_000):
        assert list(games_in(text)) == [None]
    assert [len(nodes) for nodes in games_in("(;" * 20_000 + ")" * 20_000)] == [20_000]


def opening_of(path):
    """Return a valid record of a game's first moves."""
    text = re.sub(r"\s", "", path.read_text(encoding="utf-8"))
    text = text[: text.index(";W[", 260)].rstrip("(")
    return text + ")" * (text.count("(") - text.count(")"))


WHOLE = list(map(opening_of, sorted(GAMES.glob("*.sgf"))))
PIECES = [
    *"()[];\\:0-9²٣tA",
    "",
    "AB[aa:ss]",
    "AW[dd]",
    "SZ[2]",
    "HA[9]",
    "KM[1e9]",
    ";B[]",
    ";W[]",
    "DT[0000]",
    "TM[9" * 400,
]


@settings(max_examples=200)
@given(
    st.sampled_from(WHOLE),
    st.lists(st.tuples(st.integers(0, 260), st.integers(0, 3), st.sampled_from(PIECES)), max_size=3),
)
@example(WHOLE[0], [])
@example(WHOLE[1], [])
@example(WHOLE[2], [])
@example(WHOLE[3], [])
def test_damage_gives_rows_or_a_reason(text, edits):
    for place, length, piece in edits:
        text = text[:place] + piece + text[place + length :]
    Path("a.sgf").write_text(text, encoding="utf-8")
    games = in_file("a.sgf")
    assert games and all(isinstance(game, Game | BadGame) for game in games)
    row_count = 0
    for game in (game for game in games if isinstance(game, Game)):
        rows = game_rows(game, max(game.width, game.height, 4))[0] or {npz.GLOBALS: np.empty(0)}
        moves = Replay(game).moves
        assert len(rows[npz.GLOBALS]) == sum(PASS not in pair for pair in zip(moves[:1] + moves, moves, strict=False))
        assert all(np.isfinite(array).all() for array in rows.values())
        row_count += len(rows[npz.GLOBALS])
    assert row_count or edits
