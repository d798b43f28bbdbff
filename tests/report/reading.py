"""A page as a tree, to ask of it what a reader would see."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

_VOID = ("meta", "link", "input", "img")


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in _VOID:
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)


def parse(html):
    parser = _Parser()
    parser.feed(html)
    return parser.tree.close()


def text(element):
    return " ".join("".join(element.itertext()).split())


def part(page, name, device=1):
    return page.find(f".//*[@id='device-{device}-{name}']")


def rows(element, kind):
    found = element.iterfind(f".//table[@class='{kind}']/tbody/tr")
    return [[text(cell) for cell in row] for row in found if row.get("class") != "gap"]


def tiles(page):
    found = page.find(".//div[@class='tiles']")
    return {tile.text: text(tile.find("b")) for tile in found}


def tips(element):
    return [title.text for title in element.iterfind(".//svg//title")]


def keys(element):
    return [text(entry) for entry in element.iterfind(".//ul[@class='key']/li")]
