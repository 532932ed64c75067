"""An index that lists, for a locked version, the wheels of all the user's indexes together.

pip pools the files of every index and takes the wheel that suits the interpreter best. uv looks only at the first
index that has the version, so it may take a wheel for an older Python, or an sdist. Given the pool, it chooses as pip.
"""

from __future__ import annotations

import html
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

Offer = dict[str, dict[str, str]]  # what one index has: by package, then by file name, the file's link

_FILE = re.compile(r'\burl = "(?P<url>[^"]+)"(?:.*?\bsha256 = "(?P<sha256>\w+)")?')


def offer_in(pylock: str, placeholders: Path) -> Offer:
    """Read the files that a pylock.toml lists, other than those in the folder of placeholder wheels."""
    offer: Offer = {}
    for section in pylock.split("[[packages]]")[1:]:
        package = section.split('"')[1]  # the name comes first
        for file in _FILE.finditer(section):
            address = file["url"].partition("#")[0]
            path = Path(unquote(urlsplit(address).path))
            if path.parent != placeholders:
                link = f"{address}#sha256={file['sha256']}" if file["sha256"] else address
                offer.setdefault(package, {})[path.name] = link
    return offer


def write(offers: Sequence[Offer], folder: Path) -> None:
    """Write the pooled index into `folder`, with only the packages of which uv would miss a wheel.

    `offers` are in the order in which uv asks the indexes.
    """
    for package in {package for offer in offers for package in offer}:
        first, *others = (offer[package] for offer in offers if package in offer)
        missed = {name: link for files in others for name, link in files.items() if name not in first}
        if any(name.endswith(".whl") for name in missed):
            links = [f'<a href="{html.escape(link)}">{name}</a>\n' for name, link in (first | missed).items()]
            (folder / package).mkdir()
            (folder / package / "index.html").write_text("".join(links), encoding="utf-8")
