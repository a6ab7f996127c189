"""The README's quick start runs, the manual's commands parse, and its links lead somewhere."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt
from release.shops import configure
from support import vlops, vlops_json

from vlops.cli.main import app
from vlops.core.project import Project
from vlops.release.processes import pick_free_ports

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CLI = typer.main.get_command(app)


def tokens(page, *kinds):
    blocks = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [t for block in blocks for t in (block, *(block.children or ())) if t.type in kinds]


def commands(script):
    """Each command's words, without the variables before it or a redirection after it."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in re.split(r" (?:&&|\|) ", line):
            bare = re.sub(r"^\s*(\w+=\S+ )+| (>|&\s).*| &$", "", command)
            if words := shlex.split(bare, comments=True):
                yield words


def parse(arguments):
    """Take the arguments as far as `vlops` does before it acts."""
    command, context = CLI, None
    while hasattr(command, "commands") and arguments:
        context = typer.Context(command, parent=context)
        _, arguments, _ = command.make_parser(context).parse_args(arguments)
        if not arguments or re.fullmatch("COMMAND|…", arguments[0]):
            return
        _, command, arguments = command.resolve_command(context, arguments)
    if "--help" not in arguments and not hasattr(command, "commands"):
        command.make_context(command.name, arguments, context)


def mistakes(page):
    for token in tokens(page, "fence", "code_inline"):
        is_mention = token.type == "code_inline"
        if token.info != "sh" and not (is_mention and "vlops " in token.content):
            continue
        # What a synopsis marks as optional is given, and N is a number.
        script = re.sub(r"\bN\b", "1", re.sub(r"[\[\]]", "", token.content))
        for words in (words for words in commands(script) if words[0] == "vlops"):
            try:
                parse(words[1:])
            except Exception as error:
                # A sentence may leave out what a command or option takes, or put capitals for it.
                is_short = type(error).__name__ in ("MissingParameter", "BadOptionUsage")
                if not (is_mention and (is_short or re.search("'[A-Z]+' is not", str(error)))):
                    yield f"{shlex.join(words)}: {error}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}


def dead_links(page):
    for token in tokens(page, "link_open", "image"):
        address = token.attrs.get("href") or token.attrs["src"]
        file, _, anchor = address.partition("#")
        target = page.parent / file if file else page
        if ":" not in file and (not target.exists() or (anchor and anchor not in anchors(target))):
            yield address


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_real_commands_and_links(page):
    assert [*mistakes(page), *dead_links(page)] == []


def test_wrong_commands_and_links_are_noticed(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `b`\n`vlops gate`, `vlops audit lag`, `vlops gc [--force]`\n"
        "[1](#a-b) [2](#c) ![3](gone.png)\n```sh\nA=1 vlops status && vlops promote\n```"
    )
    found = [mistake.partition(":")[0] for mistake in mistakes(page)]
    assert found == ["vlops audit lag", "vlops gc --force", "vlops promote"]
    assert list(dead_links(page)) == ["#c", "gone.png"]


def bring_data(scenes, folder):
    """The scenes as the README has a user bring them: labels.csv, and photos/0001.jpg and so on."""
    (folder / "photos").mkdir()
    names = {}
    for number, file in enumerate(sorted(scenes.glob("images/*")), 1):
        names[f"images/{file.name}"] = shutil.copy(file, folder / f"photos/{number:04}.jpg").name
    with (folder / "labels.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["image", "question", "answer", "caption"])
        table.writeheader()
        for record in map(json.loads, (scenes / "labels.jsonl").read_text().splitlines()):
            table.writerow(record | {"image": names[record["image"]]})


def make_quick(project, trained):
    """With the same data and tiny settings as `trained`, DVC need not compute its stages again."""
    shutil.copy(trained.root / "params.yaml", project.root)
    shutil.copytree(trained.root / ".dvc/cache", project.root / ".dvc/cache", dirs_exist_ok=True)
    # So few steps do not beat the blind control.
    gate = {"beats_blind": False, "rules": [{"rule": "latency", "value": 60_000}], "min_images": 2}
    configure(project, local={"gate": gate | {"confidence": 0.8}, "ports": dict(pick_free_ports())})


def test_the_quick_start(trained_once, tmp_path):
    [script] = [t.content for t in tokens(PAGES[0], "fence") if "vlops init" in t.content]
    bring_data(trained_once.root / "scenes", folder := tmp_path)
    said = ""
    with ExitStack() as stack:
        for program, *arguments in commands(script):
            if program == "cd":
                make_quick(Project(folder := folder / arguments[0]), trained_once)
            elif program != "vlops":
                subprocess.run([program, *arguments], cwd=folder, check=True)
            elif arguments[0] == "serve":
                command = [sys.executable, "-m", "vlops", *arguments]
                server = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
                stack.enter_context(server)
                stack.callback(server.terminate)
                assert "Triton is serving" in server.stdout.readline()
            else:
                said += vlops(*arguments, cwd=folder).stdout
        ask = ("--task", "vqa", "--image", "../photos/0001.jpg", "--text", "How many shapes?")
        answer = vlops_json("predict", "shop", *ask, "--env", "local", cwd=folder)
    assert "shop@1 is live in local.\nNo Triton is running." in said
    assert (answer["version"], len(answer["answers"]), server.returncode) == ("shop@1", 1, 0)
