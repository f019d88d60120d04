"""What the manual, the examples and `--help` say must be so."""

import ast
import json
import re
import shlex
from functools import cache
from urllib.parse import unquote

import pytest
import yaml
from markdown_it import MarkdownIt

from docs.generate_reference import FOLDER, commands, pages
from gpufleet.spec.configuration import MODELS
from gpufleet.spec.loading import read_documents
from gpufleet.spec.schema import DOCUMENTS, keys_of, models_under
from gpufleet.spec.settings import ProjectSettings
from tests.shared import REPOSITORY

PAGES = sorted(
    page
    for pattern in ("*.md", "docs/**/*.md", "examples/**/*.md", "skills/**/*.md")
    for page in REPOSITORY.glob(pattern)
)
MARKDOWN = MarkdownIt().enable("table")
COMMANDS = dict(commands())
# Keys that show a document to be another program's: Pulumi, GitHub, GitLab, Prometheus, Kubernetes.
FOREIGN_KEYS = {"runtime", "config", "jobs", "steps", "stages", "include", "scrape_configs", "apiVersion"}
SURROUNDINGS = [
    {"type": "task", "commands": ["x"]},
    {"type": "service", "image": "x", "port": 80},
    {"type": "fleet", "nodes": 1},
    {"type": "preset", "repo": "x/y"},
]


@cache
def tokens(page):
    return MARKDOWN.parse(page.read_text())


def blocks(language):
    for page in PAGES:
        for token in tokens(page):
            if token.type == "fence" and token.info.strip() in language:
                yield f"{page.relative_to(REPOSITORY)}:{token.map[0] + 1}", token.content


def is_foreign(data):
    if not isinstance(data, dict) or "type" in data:
        return False
    is_alerts = any("rules" in group for group in data.get("groups", ()))
    is_gitlab = any(isinstance(job, dict) and "script" in job for job in data.values())
    return is_alerts or is_gitlab or bool(FOREIGN_KEYS & set(data))


def wholes(data):
    """Return the whole documents that a block may be a part of."""
    if isinstance(data, list):
        return [{"projects": [{"name": "main", "backends": data}]}]
    if data.get("type") in MODELS or {"projects", "profiles"} & set(data):
        return [data]
    if "type" in data:
        return wholes([data])
    in_project = (
        [{"projects": [{"name": "main", **data}]}] if set(data) <= set(ProjectSettings.model_fields) else []
    )
    return in_project + [{**rest, **data} for rest in SURROUNDINGS]


def yaml_problems(text, file):
    def problems(content):
        file.write_text(content)
        return [f"{p.path}: {p.message}" for document in read_documents(file) for p in document.problems]

    documents = list(yaml.safe_load_all(text))
    if all(map(is_foreign, documents)):
        return []
    if len(documents) > 1 or wholes(documents[0]) == documents:
        return problems(text)
    return min((problems(yaml.safe_dump(whole)) for whole in wholes(documents[0])), key=len)


def usage_problem(line):
    """Parse the gpufleet command in a line of shell, without running it."""
    words = shlex.split(re.split(r"\s[|<>&#]|\)", line[line.index("gpufleet ") :])[0])
    path, arguments = "gpufleet", words[1:]
    while arguments and f"{path} {arguments[0]}" in COMMANDS:
        path = f"{path} {arguments.pop(0)}"
    command = COMMANDS[path]
    if hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        return f"{arguments[0]} is not a command"
    try:
        command.make_context(path.split()[-1], arguments)
    except Exception as error:
        return str(error) or repr(error)
    return None


def anchors(page):
    found = tokens(page)
    headings = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_key_has_a_meaning():
    models = models_under(*DOCUMENTS.values())
    missing = [
        f"{model.__name__}.{key.name}" for model in models for key in keys_of(model) if not key.meaning
    ]

    assert not missing, f"Write a one-line docstring under these fields, then run `make docs`: {missing}"


def test_the_reference_is_current():
    written, current = {path.name: path.read_text() for path in FOLDER.glob("*.md")}, pages()
    stale = sorted(name for name in written | current if written.get(name) != current.get(name))

    assert not stale, f"Run `make docs`, as these pages of docs/reference are stale: {stale}"


def test_every_help_has_an_example_of_its_own_command_that_parses():
    problems = {}
    for path, command in COMMANDS.items():
        example = command.epilog or ""
        fits = example.startswith("Example: ") and path in example
        problems[path] = usage_problem(example) if fits else f'needs epilog="Example: {path} ..."'

    assert {path: problem for path, problem in problems.items() if problem} == {}


@pytest.mark.parametrize(
    ("command", "other", "flags"),
    [
        ("apply", "preview", ["--yes", "--detach", "--wait", "--allow-downtime", "--host=::1"]),
        ("preview", "apply", ["--json", "--format=json", "--detailed-exitcode", "--refresh"]),
    ],
)
def test_apply_and_preview_list_only_their_own_options_and_parse_each_others(command, other, flags):
    contexts = (COMMANDS[f"gpufleet {name}"].make_context(name, []) for name in (command, other))
    own, others = (context.get_help() for context in contexts)

    for name in (flag.partition("=")[0] for flag in flags):
        assert (f" {name} " in own, f" {name} " in others) == (True, False), name
    assert usage_problem(f"gpufleet {other} {' '.join(flags)}") is None


def test_the_reference_of_services_leaves_out_the_outputs_that_they_refuse(tmp_path):
    service = yaml.safe_dump({**SURROUNDINGS[1], "outputs": ["model"]})

    assert yaml_problems(service, tmp_path / "service.yml")
    assert ["| `outputs` |" in pages()[name] for name in ("task.md", "service.md")] == [True, False]


def test_commands_in_the_manual_parse():
    lines = [
        (place, line)
        for place, text in blocks(("sh", "bash"))
        for line in text.replace("\\\n", " ").splitlines()
        if line.startswith("gpufleet ")
    ]

    assert len(lines) > 50
    assert [(place, line, problem) for place, line in lines if (problem := usage_problem(line))] == []


def test_yaml_and_python_in_the_manual_are_valid(tmp_path):
    problems = {place: yaml_problems(text, tmp_path / "block.yml") for place, text in blocks(("yaml", "yml"))}
    for place, text in blocks(("python",)):
        ast.parse(text, place)

    assert len(problems) > 20
    assert {place: found for place, found in problems.items() if found} == {}


def test_every_example_is_valid(tmp_path):
    problems = {}
    for path in (REPOSITORY / "examples").rglob("*"):
        if path.suffix in (".yml", ".yaml"):
            problems[path] = yaml_problems(path.read_text(), tmp_path / "example.yml")
        elif path.suffix in (".py", ".json"):
            (ast.parse if path.suffix == ".py" else json.loads)(path.read_text())

    assert len(problems) > 15
    assert {path: found for path, found in problems.items() if found} == {}


def test_relative_links_and_anchors_resolve():
    broken = []
    for page in PAGES:
        inline = [child for token in tokens(page) for child in token.children or ()]
        for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline)):
            name, _, anchor = unquote(link).partition("#")
            target = (page.parent / name).resolve() if name else page
            if re.match(r"\w+:", link):
                continue
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(REPOSITORY)}: {link}")

    assert broken == []


@pytest.mark.parametrize("text", ["type: task\ncomands: [a]", "resources: {gpus: 1}", "- type: hotaisle"])
def test_a_mistake_in_a_block_or_in_part_of_one_would_be_found(tmp_path, text):
    assert yaml_problems(text, tmp_path / "block.yml")


@pytest.mark.parametrize("line", ["gpufleet lgos a", "gpufleet ps --evrything", "gpufleet fleet delete"])
def test_a_mistake_in_a_command_would_be_found(line):
    assert usage_problem(line)
