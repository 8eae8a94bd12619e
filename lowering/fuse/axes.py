"""The axes of a row group."""

import enum


class Axes(enum.Flag):
    """What a value varies with."""

    NONE = 0
    ROW = 1
    COLUMN = 2
    ELEMENT = ROW | COLUMN
