"""The public protos of the installed kvbaton."""

import re
from importlib.resources import files

PACKAGE = "kvbaton/protos/v1"


def public_protos(name="router.proto"):
    """The texts of a file and of all that it imports, by file name."""
    text = files(PACKAGE.replace("/", ".")).joinpath(name).read_text()
    texts = {name: text}
    for imported in re.findall(rf'^import (?:public )?"{PACKAGE}/(.+)";', text, re.MULTILINE):
        texts |= public_protos(imported)
    return texts
