"""Games between any two programs that speak the Go Text Protocol. No torch is imported."""

import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

from lightning_tasks.core.console import Heartbeat, warn
from lightning_tasks.core.errors import InputError, RunFailed
from lightning_tasks.datamodules.go.sgf.board import PASS, Grid, Position
from lightning_tasks.go.engine.games import Match
from lightning_tasks.go.engine.process import dies_with_us, last_words

PATIENCE_SECONDS = 600  # for one answer
_SECONDS_UNTIL_HINT = 10
_VOID = "Void"  # SGF's result for a game without one
_COLUMNS = "ABCDEFGHJKLMNOPQRST"


class Program:
    """A running GTP player. ``ask`` returns None for a command that it does not know or accept."""

    def __init__(self, command: Sequence[str]) -> None:
        self.name, self._last_refusal = shlex.join(command), ""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the program
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        try:
            self._process = subprocess.Popen(command, **pipes, preexec_fn=dies_with_us())  # type: ignore[call-overload]
        except OSError as error:
            self._errors.close()
            raise InputError(f"gtp:{self.name}: cannot be started ({error.strerror}). Check the command.") from error

    def ask(self, command: str) -> str | None:
        watchdog = threading.Timer(PATIENCE_SECONDS, self._process.kill)
        watchdog.start()
        try:
            with suppress(OSError):
                self._process.stdin.write(f"{command}\n".encode())
                self._process.stdin.flush()
            lines: list[str] = []
            while (line := self._process.stdout.readline(10_000)) and (line.strip() or not lines):
                if line.strip():
                    lines.append(line.decode(errors="replace").strip())
                if lines and lines[0][0] not in "=?":
                    raise InputError(
                        f"{self.name}: said {lines[0][:60]!r}, which is not GTP. Start it in its GTP mode."
                    )
        finally:
            watchdog.cancel()
        if not line:
            raise RunFailed(f"{self.name} ended, or gave no answer to `{command}` in time: {last_words(self._errors)}")
        self._last_refusal = lines[0][1:200].strip()
        return lines[0][1:].strip() if lines[0][0] == "=" else None

    def tell(self, command: str) -> str:
        """Send a command that the program must accept, and return its answer."""
        if (answer := self.ask(command)) is None:
            raise RunFailed(f"{self.name} refuses `{command}` ({self._last_refusal}). Check its settings and rules.")
        return answer

    def greet(self) -> None:
        hint = f"{self.name} has not answered yet. Is it started in its GTP mode?"
        (timer := threading.Timer(_SECONDS_UNTIL_HINT, warn, [hint])).start()
        try:
            self.ask("protocol_version")
        finally:
            timer.cancel()

    def close(self) -> None:
        self._process.kill()
        with self._errors, suppress(OSError), self._process:
            pass


def play_games(match: Match, commands: Sequence[Sequence[str]]) -> list[str]:
    """Play games between A and B, who alternate as Black, and return their records. Each thread runs both programs."""
    tables, records = min(match.threads, match.games), dict[int, str]()
    numbers, heartbeat = iter(range(match.games)), Heartbeat("Games:", match.games)

    def play_at(programs: list[Program]) -> None:
        for number in numbers:
            black, white = ("A", "B") if number % 2 == 0 else ("B", "A")
            result, moves = _Game(match, programs[::-1] if number % 2 else programs).play()
            rules = f"SZ[{match.board_size}]KM[{match.actual_komi:g}]RU[koPOSITIONALscoreAREAtaxNONEsui0]"
            records[number] = f"(;FF[4]GM[1]{rules}PB[{black}]PW[{white}]RE[{result}]{moves})"
            heartbeat(len(records))

    # The programs are ended first, so that after a failure or an interrupt no thread plays on.
    with ThreadPoolExecutor(tables) as pool, ExitStack() as running:
        pairs = [[running.enter_context(closing(Program(command))) for command in commands] for _ in range(tables)]
        for program in pairs[0]:
            program.greet()
        list(pool.map(play_at, pairs))
    if forfeits := sum("+F]" in record for record in records.values()):
        warn(f"{forfeits} games were lost by an illegal move. Check the programs' rules.")
    if void := sum(f"RE[{_VOID}]" in record for record in records.values()):
        warn(f"{void} games count as draws, since the players name different winners and do not play them out.")
    return [records[number] for number in range(match.games)]


class _Game:
    """One refereed game.

    After two passes the players count. If they name different winners, or neither can count, they are asked to capture
    the stones that they consider dead, and every stone then counts. GTP requires neither of the two commands for this.
    """

    def __init__(self, match: Match, black_and_white: list[Program]) -> None:
        self.match, self.players, self.grid = match, black_and_white, Grid(match.board_size, match.board_size)
        self.position, self.moves = Position(0, 0), list[str]()
        self._counts: list[str] = []
        self._cleans_up = [False, False]

    def play(self) -> tuple[str, str]:
        """Play the game, and return its result and its moves in SGF."""
        for player in self.players:
            for command in (f"boardsize {self.match.board_size}", "clear_board", f"komi {self.match.actual_komi:g}"):
                player.tell(command)
        result = self._until_two_passes(False) or self._agreed() or self._until_two_passes(True)
        return result or self._counted(), "".join(self.moves)

    def _until_two_passes(self, is_cleanup: bool) -> str | None:
        """Play until both players pass. Return the result if one resigns or forfeits by an illegal move."""
        passes = 0
        while passes < 2 and len(self.moves) < 4 * self.match.board_size**2:
            turn = len(self.moves) % 2
            colour, winner, player = "BW"[turn], "WB"[turn], self.players[turn]
            answer = player.ask(f"kgs-genmove_cleanup {colour}") if is_cleanup else None
            self._cleans_up[turn] = bool(answer)
            answer = answer or player.tell(f"genmove {colour}")
            move = self._point(answer := answer.upper())
            if move is None or (after := self.grid.play(self.position, move)) is None:
                return f"{winner}+{'R' if answer == 'RESIGN' else 'F'}"
            self.players[1 - turn].tell(f"play {colour} {answer}")
            place = "" if move == PASS else "".join(chr(ord("a") + number) for number in self.grid.place(move))
            self.moves.append(f";{colour}[{place}]")
            self.position, passes = after, passes + 1 if move == PASS else 0
        return None

    def _point(self, vertex: str) -> int | None:
        size = self.match.board_size
        if not (found := re.fullmatch(rf"([{_COLUMNS[:size]}])([1-9][0-9]?)", vertex)) or int(found[2]) > size:
            return PASS if vertex == "PASS" else None
        return self.grid.point(_COLUMNS.index(found[1]), size - int(found[2]))

    def _agreed(self) -> str | None:
        answers = [(player.ask("final_score") or "").upper() for player in self.players]
        self._counts = [answer for answer in answers if re.fullmatch(r"[BW]\+[0-9.]+|0", answer)]
        return self._counts[0] if len({count[0] for count in self._counts}) == 1 else None

    def _counted(self) -> str:
        black, white = self.position[:2][:: -1 if len(self.moves) % 2 else 1]
        # A dead stone shares the empty points around it with the stones that have killed it.
        is_settled = self.grid.counted_area(black, white) | self.grid.counted_area(white, black) == self.grid.all
        if black and white and not is_settled and not all(self._cleans_up):
            if self._counts:
                return _VOID
            raise RunFailed(
                f"{' and '.join(player.name for player in self.players)} cannot tell who has won: neither answers "
                "final_score, and dead stones may be left. Have them capture all dead stones and fill all neutral "
                "points before they pass, or give one program that can count."
            )
        areas = self.grid.counted_area(black, white).bit_count(), self.grid.counted_area(white, black).bit_count()
        lead = areas[0] - areas[1] - self.match.actual_komi
        return f"{'B' if lead > 0 else 'W'}+{abs(lead):g}" if lead else "0"
