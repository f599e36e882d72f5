"""Fails if the reference would be blank for a name of a namespace, or of the C header.

It takes the folder of Doxygen's XML. One comment serves all the overloads or specialisations of a
name. Doxygen's own warning would ask for one on each of those, and on every member of a class.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def declarations(folder: Path) -> Iterator[tuple[str, ElementTree.Element]]:
    for path in sorted(folder.glob("*.xml")):
        for compound in ElementTree.parse(path).iterfind("compounddef"):
            name, kind = compound.findtext("compoundname", ""), compound.get("kind")
            if "detail" in name or compound.get("prot", "public") != "public":
                continue
            if kind in ("class", "struct", "union", "concept"):
                yield name.partition("<")[0], compound
            elif kind in ("namespace", "file"):
                scope = f"{name}::" if kind == "namespace" else ""
                for member in compound.iterfind("sectiondef/memberdef"):
                    if member.get("kind") != "define":
                        yield scope + member.findtext("name", "").partition("<")[0], member


def main() -> None:
    places: dict[str, str] = {}
    described = set()
    for name, one in declarations(Path(sys.argv[1])):
        for place in one.iterfind("location"):
            places.setdefault(name, f"{place.get('file')}:{place.get('line')}")
        if any(one.find(f"{part}description/para") is not None for part in ("brief", "detailed")):
            described.add(name)
    if not described:
        sys.exit(f"{sys.argv[1]} has no declarations")
    if blank := [
        f"{at}: {name} has no comment" for name, at in places.items() if name not in described
    ]:
        sys.exit("\n".join(sorted(blank)))


if __name__ == "__main__":
    main()
