"""All the results in one SVG: a row for each library, and a cell for each storm."""

import itertools

from .catalogue import EVERYDAY
from .clients import PEERS, TITLES

ON_TARGET, MISSED, INK = "#1f6fb2", "#f6d5bd", "#24292f"
LABELS, TOP, PITCH, ROW, GAP, SCORE = 128, 44, 8, 22, 6, 34  # in pixels


def _text(x, y, words, extra=""):
    return f'<text x="{x:g}" y="{y}"{extra}>{words}</text>'


def _centred(x, y, words, bold=False):
    return _text(x, y, words, ' text-anchor="middle"' + ' font-weight="bold"' * bold)


class _Cells:
    """The cells of one colour are one path, which keeps the file small."""

    def __init__(self):
        self.paths = {ON_TARGET: "", MISSED: "", "#fff": ""}

    def add(self, x, y, on_target, better=False):
        self.paths[ON_TARGET if on_target else MISSED] += f"M{x} {y}h7v18h-7z"
        if better:
            self.paths["#fff"] += f"M{x + 3.5} {y + 5}l2.7 4-2.7 4-2.7-4z"

    def shapes(self):
        return [f'<path fill="{fill}" d="{path}"/>' for fill, path in self.paths.items() if path]


def draw(outcomes):
    """`outcomes` are pairs of a storm and its results by client, as `runner.compare` gives them."""
    clients = list(outcomes[0][1])
    rows = {client: TOP + ROW * number for number, client in enumerate(clients)}
    cells, x = _Cells(), LABELS
    texts = [
        _text(x - 8, y + 13, TITLES.get(client, client), ' text-anchor="end"')
        for client, y in rows.items()
    ]
    for everyday, group in itertools.groupby(outcomes, lambda pair: pair[0].family == EVERYDAY):
        suite, left = list(group), x
        for title, members in itertools.groupby(suite, lambda pair: pair[0].family):
            start = x
            for _, results in members:
                for client, result in results.items():
                    better = client in PEERS and "bide" in results and result.beats(results["bide"])
                    cells.add(x, rows[client], not result.misses, better)
                x += PITCH
            if not everyday:
                texts.append(_centred((start + x) / 2, TOP - 7, title))
            x += GAP
        heading = f"{len(suite)} {EVERYDAY if everyday else 'standard'} storms"
        texts.append(_centred((left + x - GAP) / 2, 18, heading, bold=True))
        for client, y in rows.items():
            score = sum(not results[client].misses for _, results in suite)
            texts.append(_centred(x + 7, y + 13, score, bold=True))
        x += SCORE
    y = TOP + ROW * len(clients) + 8
    for offset, meaning, on_target, better in (
        (0, "on target", True, False),
        (95, "off target", False, False),
        (190, "on target, and better than bide in at least one figure", True, True),
    ):
        cells.add(LABELS + offset, y, on_target, better)
        texts.append(_text(LABELS + offset + 13, y + 13, meaning))
    width, height = max(x - 8, 640), y + 28
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" font-family="Helvetica,Arial,sans-serif" font-size="12" fill="{INK}">'
    )
    title = "<title>The storms in which each library meets the target</title>"
    paper = f'<rect width="{width}" height="{height}" fill="#fff"/>'
    return "\n".join([opening, title, paper, *cells.shapes(), *texts, "</svg>\n"])
