"""Copies quantised weights out of their panels, for the problems that no engine multiplies as they are."""

from __future__ import annotations

from ..._core.blocks import ORDERS, PANEL, SECTION_PADDING, Blocks, panel_word
from ..._core.dtypes import UINT8
from ..._core.problem import Problem, product_of
from ..._core.protocols import Schedule
from . import maps


def with_plain_codes(schedule: Schedule, problem: Problem) -> Problem:
    """The same problem, with b in the plain arrangement."""
    if not isinstance(encoding := problem.encoding, Blocks) or not encoding.is_in_panels:
        return problem
    (a, b), plain = problem.factors, encoding._replace(is_in_panels=False)
    sizes = product_of(problem).k, problem.n
    sections, views = encoding.sections(sizes[::-1] if encoding.is_transposed else sizes), []
    for section, view in zip(sections, b.views, strict=True):
        if section.name in ORDERS:
            views.append(view)
            continue
        word, (n, count) = panel_word(section.name, section.dtype), section.shape
        row_bytes = count * section.dtype.size
        room = schedule.scratch(UINT8, (n * row_bytes + SECTION_PADDING,))
        shape = n // PANEL, PANEL, row_bytes // word.size
        source, target = (
            x._replace(dtype=word).with_axes(list(zip(shape, (PANEL * row_bytes, *strides), strict=True)))
            for x, strides in ((view, (word.size, PANEL * word.size)), (room, (row_bytes, word.size)))
        )
        schedule.solve(maps.copy(problem.device, source, target))
        views.append(view._replace(slot=room.slot, offset=room.offset))
    return problem.with_factors([a, b._replace(view=views[0], encoding=plain, side_views=tuple(views[1:]))])
