"""Print the oldest release of each dependency that pyproject.toml admits, as a requirements file.

python scripts/floors.py [NAME ...]   leaves out the named ones
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, floor = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    if name not in sys.argv[1:]:
        print(f"{name}=={floor}")
