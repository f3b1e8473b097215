"""Write the table at the end of docs/pitfalls.md from the catalogue: python scripts/pitfall_table.py"""

from pathlib import Path

from nbkit.pitfalls.match import catalogue

PAGE = Path(__file__).resolve().parents[1] / "docs" / "pitfalls.md"
MARK = "<!-- scripts/pitfall_table.py writes the rest of this page. -->\n"


def page() -> str:
    rows = [["id", "what you see", "cause", "fix", "releases", "evidence"], ["---"] * 6]
    for name, entry in catalogue()["pitfall"].items():
        evidence = ["reproduced" if entry["reproduced"] else "from reports"]
        if notebook := entry.get("notebook"):
            evidence.append(f"[notebook {Path(notebook).name[:2]}](../{notebook})")
        texts = [entry[column] for column in ("symptom", "cause", "fix", "releases")]
        rows.append([f"`{name}`", *texts, ", ".join([*evidence, entry["source"]])])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{PAGE.read_text(encoding='utf-8').partition(MARK)[0]}{MARK}\n{table}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
