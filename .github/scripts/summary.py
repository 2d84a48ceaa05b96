"""`summary.py FOLDER` merges the JUnit reports in a folder into one page of Markdown."""

import html
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

MOST_FAILURES = 50  # GitHub drops a summary of over 1 MiB.


def code(text: str) -> str:
    """One line of a block of HTML, in which Markdown has no meaning."""
    return f"<code>{html.escape(' '.join(text.split())[:300])}</code>"


def row(name: str, counts: Counter[str]) -> str:
    cells = [name, counts["passed"], counts["failed"], counts["skipped"], counts["ms"] // 1000]
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


def summary(reports: list[Path]) -> str:
    rows, failures, total = [], [], Counter[str]()
    for report in reports:
        counts = Counter[str]()
        for case in ElementTree.parse(report).iter("testcase"):
            counts["ms"] += round(1000 * float(case.get("time", 0)))
            if faults := case.findall("failure") + case.findall("error"):
                counts["failed"] += 1
                name = f"{report.stem}: {case.get('classname')}.{case.get('name')}"
                failures.append(f"<li>{code(name)}: {code(faults[0].get('message', ''))}</li>")
            else:
                counts["skipped" if case.findall("skipped") else "passed"] += 1
        rows.append(row(code(report.stem), counts))
        total += counts
    if len(failures) > MOST_FAILURES:
        failures[MOST_FAILURES:] = [f"<li>and {len(failures) - MOST_FAILURES} more</li>"]
    heads = "".join(f"<th>{h}</th>" for h in ("Report", "Passed", "Failed", "Skipped", "Seconds"))
    table = ["<table>", f"<tr>{heads}</tr>", *rows, row("All", total), "</table>"]
    return "\n".join(["## Tests", "", *table, "<ul>", *failures, "</ul>"])


if __name__ == "__main__":
    found = sorted(Path(sys.argv[1]).glob("*.xml"))
    if not found:
        sys.exit(f"{sys.argv[1]} holds no JUnit report: no test ran")
    print(summary(found))
