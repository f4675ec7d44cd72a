from pathlib import Path

FOLDER = Path(__file__).parent / "releases"
RELEASES = sorted(FOLDER.glob("*/"))
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
