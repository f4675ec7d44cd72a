from pathlib import Path

FOLDER = Path(__file__).parent / "releases"
RELEASES = sorted(FOLDER.glob("*/"))
