"""HTML pieces. Every plain string that goes in is escaped, so users' names stay text."""

import base64
import html
from collections.abc import Iterable, Sequence

from emulator import __version__
from emulator.common.text import printable

# Scoped by class, since a notebook shows these pieces inside a page of its own.
_STYLE = """
.gpu-emulator { font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
.gpu-emulator h1 { font-size: 1.3em; line-height: 1.3; margin: 0 0 .8em }
.gpu-emulator h2 { font-size: 1.1em; margin: 1.8em 0 .5em; padding-top: .8em; border-top: 1px solid #8884 }
.gpu-emulator p { margin: .4em 0 }
.gpu-emulator .lead { font-size: 1.15em; font-weight: 600 }
.gpu-emulator .warning { border-left: 4px solid #e69f00; padding: .2em .7em; background: #e69f0018 }
.gpu-emulator .cards { display: flex; flex-wrap: wrap; gap: .7em; margin: .8em 0 }
.gpu-emulator .cards > div { flex: 1 1 8em; min-width: min-content; border: 1px solid #8884; border-radius: 8px;
  padding: .6em .9em }
.gpu-emulator .cards b { display: block; font-size: 1.6em; line-height: 1.25; white-space: nowrap }
.gpu-emulator small { display: block; opacity: .75; font-size: .87em }
.gpu-emulator .scroll { overflow-x: auto; margin: .6em 0 }
.gpu-emulator table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.gpu-emulator td, .gpu-emulator th { overflow-wrap: normal; vertical-align: top }
.gpu-emulator td, .gpu-emulator th { padding: .25em .9em .25em 0; text-align: left; border-bottom: 1px solid #8883 }
.gpu-emulator td.r, .gpu-emulator th.r { text-align: right }
.gpu-emulator td.r { white-space: nowrap }
.gpu-emulator code { font: .9em ui-monospace, monospace; background: #8882; padding: .15em .35em; border-radius: 4px }
.gpu-emulator pre { font: .9em/1.45 ui-monospace, monospace; background: #8882; padding: .7em; border-radius: 6px;
  white-space: pre-wrap }
.gpu-emulator pre.command { user-select: all }
.gpu-emulator li { margin: .3em 0 }
.gpu-emulator .charts { display: grid; gap: 1em; grid-template-columns: repeat(auto-fit, minmax(min(26em, 100%), 1fr));
  align-items: start }
.gpu-emulator img { width: 100%; max-width: 36em }
.gpu-emulator .wide img { max-width: none }
@media (max-width: 64em) {
  .gpu-emulator table { font-size: .9em }
  .gpu-emulator td:not(.r) { overflow-wrap: anywhere }
  .gpu-emulator .many thead, .gpu-emulator .many td:empty { display: none }
  .gpu-emulator .many table, .gpu-emulator .many tbody { display: block }
  .gpu-emulator .many tr { display: flex; flex-wrap: wrap; border-bottom: 1px solid #8886; padding: .4em 0 }
  .gpu-emulator .many td { border: 0; padding-block: 0; }
  .gpu-emulator .many td:first-child { font-weight: 600 }
  .gpu-emulator .many td::before { content: attr(data-column) " "; opacity: .6; font-weight: 400 }
}
"""
_PAGE_STYLE = "body { max-width: 66em; margin: 0 auto; padding: 1.5em 1em; color: #1b1f24; background: #fff }"
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Markup(str):
    """This HTML is already safe."""


def _escaped(text: object) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))


def tag(name: str, *children: object, kind: str = "", column: object = "") -> Markup:
    """`name` and `kind` (its class) are ours, never a user's. `column` labels a cell on a narrow screen."""
    attribute = f' class="{kind}"' * bool(kind) + f' data-column="{_escaped(column)}"' * bool(column)
    return Markup(f"<{name}{attribute}>{''.join(map(_escaped, children))}</{name}>")


def paragraphs(*sentences: str, kind: str = "") -> Markup:
    return Markup("".join(tag("p", sentence, kind=kind) for sentence in sentences if sentence))


def preformatted(text: str, kind: str = "") -> Markup:
    return tag("pre", Markup("\n".join(map(_escaped, text.split("\n")))), kind=kind)


def table(rows: Sequence[Sequence[object]], align: str) -> Markup:
    """The first row is the header. On a narrow screen, a row of many cells wraps."""

    def row(texts: Sequence[object], name: str) -> Markup:
        cells = zip(texts, ["r" * (side == "r") for side in align], rows[0], strict=True)
        return tag("tr", *(tag(name, text, kind=kind, column=column) for text, kind, column in cells))

    body = tag("tbody", *(row(texts, "td") for texts in rows[1:] if any(texts)))
    whole = tag("table", tag("thead", row(rows[0], "th")), body)
    return tag("div", whole, kind="scroll" + " many" * (len(align) > 4))


def cards(figures: Iterable[Sequence[str]]) -> Markup:
    """Each is a name, a figure, and lines of small print."""
    boxes = (
        tag("div", name, tag("b", figure), *(tag("small", note) for note in notes if note))
        for name, figure, *notes in figures
    )
    return tag("div", *boxes, kind="cards")


def image(svg: bytes, description: str, for_phones: bytes | None = None) -> Markup:
    """An image, unlike inline SVG, can neither run nor load anything."""

    def address(picture: bytes) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(picture).decode()}"

    source = f'<source media="(max-width: 40em)" srcset="{address(for_phones)}">' if for_phones else ""
    picture = Markup(f'{source}<img alt="{_escaped(description)}" src="{address(svg)}">')
    return tag("picture", picture, kind="wide" if for_phones else "")


def fragment(*children: object) -> Markup:
    return tag("div", tag("style", Markup(_STYLE)), *children, kind="gpu-emulator")


def document(title: str, *children: object) -> str:
    """Makes a whole page, with no script and nothing to fetch."""
    footer = tag("p", tag("small", f"Simulated, not measured, by gpu-emulator {__version__}."))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{tag('title', title)}<style>{_PAGE_STYLE}</style></head>\n"
        f"<body>{tag('main', fragment(*children, footer))}</body></html>\n"
    )
