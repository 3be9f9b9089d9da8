"""A forest over all of a table's columns, in which each one-hot group is one category."""

import math
from dataclasses import replace

import numpy as np

from guard.tensors import Array
from guard.verification.tolerances import Tolerances
from guard.verification.trees.boxes import WORD_BITS, pack, unpack
from guard.verification.trees.forest import Forest


def regrouped(forest: Forest, tolerances: Tolerances, largest: float) -> Forest:
    """The same trees, with the columns of `tolerances` as their features.

    A column that they do not read gets one cell, which ends at `largest` on both sides.
    """
    everything = np.array([-largest]), np.array([largest])
    cells = dict.fromkeys(range(len(tolerances.names)), everything)
    ordered = np.ones(len(cells), bool)
    ordered[forest.columns] = forest.ordered
    for feature, place in enumerate(forest.columns.tolist()):
        own = slice(*forest.first_cell[feature : feature + 2])
        cells[place] = forest.start[own], forest.end[own]

    widths = (1 + len(group.labels) for group, _ in tolerances.groups)
    words = max(forest.words, math.ceil(max(widths, default=0) / WORD_BITS))
    left_bits = np.pad(forest.left_bits, ((0, 0), (0, words - forest.words)))
    place = forest.columns[forest.feature]
    is_split = forest.left != np.arange(len(forest.left))
    for group, members in tolerances.groups:
        numbers = np.arange(len(group.labels))
        for number, member in enumerate(members):
            nodes = np.flatnonzero(is_split & (forest.columns[forest.feature] == member))
            if len(nodes):
                off, on = (_goes_left(forest, nodes, value)[:, None] for value in (0, 1))
                is_left = np.where(numbers == number, on, off)
                left_bits[nodes] = pack(np.pad(is_left, ((0, 0), (1, 0))), words)
                place[nodes] = members[0]
            cells[member], ordered[member] = everything, True
        cells[members[0]], ordered[members[0]] = (numbers, numbers), False

    starts, ends = zip(*cells.values(), strict=True)
    first_cell = np.cumsum([0, *map(len, starts)])
    cut = forest.cut - forest.first_cell[forest.feature] + first_cell[place]
    return replace(
        forest,
        columns=np.arange(len(cells)),
        ordered=ordered,
        first_cell=first_cell,
        start=np.concatenate(starts, dtype=np.float64),
        end=np.concatenate(ends, dtype=np.float64),
        feature=place.astype(np.int32),
        cut=np.where(ordered[place], cut, 0).astype(np.int32),
        left_bits=left_bits,
    )


def _goes_left(forest: Forest, nodes: Array, value: float) -> Array:
    """For nodes that all split on one feature."""
    feature = forest.feature[nodes[0]]
    first, past = forest.first_cell[feature : feature + 2]
    cell = min(int(forest.end[first:past].searchsorted(value)), past - first - 1)
    if forest.ordered[feature]:
        return np.asarray(first + cell <= forest.cut[nodes])
    return unpack(forest.left_bits[nodes])[:, 1 + cell]
