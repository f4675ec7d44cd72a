import re

from tests.compat import CHANGELOG, RELEASES
from tests.compat.breaks import BREAKS
from tests.compat.surface import breaks, function, surface


def test_all_that_a_release_offered_is_still_there(mesh, tmp_path):
    today = surface(mesh, tmp_path)
    excepted = {line for each in BREAKS for line in each.removed}
    assert RELEASES
    for release in RELEASES:
        found = breaks(set((release / "surface.txt").read_text().splitlines()) - excepted, today)
        assert not found, "\n".join([f"Programs written for {release.name} would break:", *found])


def test_each_deliberate_break_has_its_upgrade_step_and_its_test():
    assert re.findall(r"^- \*\*(.+?)\.\*\* ", CHANGELOG.read_text(), re.MULTILINE) == [
        b.title for b in BREAKS
    ]
    tests = "".join(path.read_text() for path in CHANGELOG.with_name("tests").rglob("test_*.py"))
    assert [each.test for each in BREAKS if f"def {each.test}(" not in tests] == []


def test_a_signature_may_only_grow_more_lenient():
    def after(changed):
        return breaks(set(function("f", lambda a, b=1: None)), set(function("f", changed)))

    assert after(lambda a=0, b=1, c=2: None) == []
    assert after(lambda a, b=1, *, c: None) == ["new: f requires c"]
    assert after(lambda a, b=2: None) == ["missing: f(b) = 1"]
    assert after(lambda a, c=2, b=1: None) == ["missing: f(b) at position 2"]
    assert after(lambda a, /, b=1: None) == ["missing: f(a) by keyword"]
