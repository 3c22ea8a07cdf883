#!/usr/bin/env python3
"""Removes each safety rule of rules.toml in turn, and fails unless the simulation notices.

Usage: run.py [NAME ...]

All the edits go into one scratch copy of the sources, each behind a test of the variable
REMOVED_RULE, so that one build serves for all. The checkout is not touched.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
SCRATCH = ROOT / "target" / "mutants"
SEEDS = "0..5000"
CONTROL_SEEDS = "0..200"

Rule = dict[str, str]


def copy_sources() -> None:
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in filter(None, listing.split("\0")):
        (SCRATCH / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, SCRATCH / name)


def edit(name: str, rule: Rule) -> None:
    path = SCRATCH / "actors" / rule["file"]
    source = path.read_text()
    if (count := source.count(rule["find"])) != 1:
        sys.exit(f"{name}: its text occurs {count} times in {rule['file']}; update rules.toml")
    switch = f'std::env::var("REMOVED_RULE").is_ok_and(|rule| rule == "{name}")'
    edited = rule["edit"].replace("REMOVED", switch).replace("FOUND", rule["find"])
    path.write_text(source.replace(rule["find"], edited))


def search(name: str, seeds: str) -> str | None:
    """Says which seed failed first and why, if any did."""
    command = [str(SCRATCH / "target/release/examples/ordeal"), "--keep-going", seeds]
    environment = {**os.environ, "REMOVED_RULE": name}
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        lines = iter(run.stdout or [])
        for line in lines:
            if line.endswith("FAILED\n"):
                why = next(lines).strip()
                run.kill()
                checker = re.match(r"\[(.*?)\]", why)
                return f"seed {line.split()[1]:>4}: {checker[1] if checker else why[:100]}"
    if run.returncode != 0:
        sys.exit(f"{name}: the search ended with status {run.returncode} and no failing seed")
    return None


def main() -> None:
    rules: dict[str, Rule] = tomllib.loads((HERE / "rules.toml").read_text())
    if unknown := set(sys.argv[1:]) - set(rules):
        sys.exit(f"no such rule: {', '.join(sorted(unknown))}")
    copy_sources()
    for name, rule in rules.items():
        edit(name, rule)
    build = [os.environ.get("CARGO", "cargo"), "build", "--release", "--example", "ordeal"]
    subprocess.run(build, cwd=SCRATCH, env={**os.environ, "CARGO_TARGET_DIR": "target"}, check=True)

    if failure := search("none", CONTROL_SEEDS):
        sys.exit(f"with every rule in place, the search fails at {failure}")
    survivors = []
    for name in sys.argv[1:] or rules:
        failure = search(name, SEEDS)
        print(f"{name:42} {failure or 'NOT CAUGHT'}", flush=True)
        if not failure:
            survivors.append(name)
    if survivors:
        sys.exit(f"not caught: {', '.join(survivors)}")


if __name__ == "__main__":
    main()
