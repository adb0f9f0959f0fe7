"""The arrays of KataGo's npz files, by name and size. No torch is imported, since the shuffler needs none."""

import math

import numpy as np

Arrays = dict[str, np.ndarray]  # by name, each with the rows on its first axis

PLANES = "binaryInputNCHWPacked"
GLOBALS = "globalInputNC"
METADATA = "metadataInputNC"
POLICY_TARGETS = "policyTargetsNCMove"
GLOBAL_TARGETS = "globalTargetsNC"
SCORE_TARGETS = "scoreDistrN"
BOARD_TARGETS = "valueTargetsNCHW"
Q_TARGETS = "qValueTargetsNCMove"
INPUT_ARRAYS = (PLANES, GLOBALS)
TARGET_ARRAYS = (POLICY_TARGETS, GLOBAL_TARGETS, SCORE_TARGETS, BOARD_TARGETS)
# Our own arrays, of a teacher's outputs. ``rows.Lesson`` describes them.
TEACHER_MOVES, TEACHER_VALUES, TEACHER_MAPS = TEACHER_ARRAYS = ("teacherMoves", "teacherValues", "teacherMaps")

ROW_WEIGHT, IS_FINISHED = 25, 27  # columns of the global targets
TEACHER_LEAD = 5  # a column of the teacher's values
POINTS_PER_UNIT = 20.0  # of a raw score output

INPUT_PLANES = 22
GLOBAL_INPUTS = 19
METADATA_INPUTS = 192
GLOBAL_TARGET_COLUMNS = 64
NEWEST_GLOBAL_TARGET_COLUMNS = 80  # from v1.17; no loss reads the added ones
EXTRA_SCORE_RADIUS = 60
MIN_EDGE, MAX_EDGE = 4, 37


def edge_from_packed_width(width: int) -> int:
    """Return the edge length of planes that pack to ``width`` bytes. From 4 on, each edge has its own width."""
    return math.isqrt(8 * width)
