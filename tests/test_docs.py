"""The examples in the manual run as they stand.

A page is one script: its `python` and `sh` blocks run in order, in one folder and one namespace.
A block that follows `<!-- not run: REASON -->` is only checked for its syntax and its flags.
"""

import ast
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from benchmarks import memory
from tenuto import api
from tenuto.cli import app
from tenuto.serve import process
from tests.example_files import FILES

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The other two show benchmarks, which are too slow to run here.
WITH_EXAMPLES = [page for page in PAGES if page.name not in ("kernels.md", "performance.md")]
BLOCK = re.compile(r"(<!-- not run: .+ -->\s*)?^( *)```(\w*)\n((?s:.*?))^ *```", re.MULTILINE)
PORT = re.compile(r'(?:localhost|127\.0\.0\.1)(?::|", )(8000)')
LOGS = ("tenuto.models", "tenuto.serve")
# These install, download or measure, so they are checked and not run.
SET_UP = re.compile(r"(pip|make|hf|micromamba|python benchmarks/\S+|python -m pytest|pytest)( |$)")


def blocks_of(page):
    """The language and code of each example, and whether it is to be run."""
    for excuse, indent, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language in ("python", "sh"):
            yield language, re.sub(rf"(?m)^{indent}", "", code), not excuse
        else:
            assert language in ("", "text", "json", "yaml", "nginx"), f"```{language} is not run"


def commands_of(script):
    command = ""
    for line in script.replace("\\\n", " ").splitlines(keepends=True):
        try:
            words = shlex.split(command := command + line, comments=True)
        except ValueError:  # A quotation goes on in the next line.
            continue
        if words:
            yield command.strip(), words
        command = ""
    assert not command, f"a quotation never ends: {command}"


def check(words):
    """What a command names is there: its flags, extras, targets and scripts."""
    flags = [word.partition("=")[0] for word in words if re.fullmatch(r"--[\w-]+(=.*)?", word)]
    match words:
        case [setting, *rest] if re.match(r"[A-Z_]+=", setting):
            check(rest)
        case ["tenuto", *rest]:
            command = get_command(app)
            while hasattr(command, "commands") and not rest[0].startswith("-"):
                command = command.commands[rest.pop(0)]
            known = {name for each in command.params for name in each.opts + each.secondary_opts}
            assert set(flags) <= known | {"--help"}
        case ["pip", "install", *rest]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            for extras in re.findall(r"(?:\.|tenuto)\[(.*?)\]", " ".join(rest)):
                assert set(extras.split(",")) <= project["optional-dependencies"].keys()
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["python", script, *_] if script.startswith(("benchmarks/", "examples/")):
            source = (ROOT / script).read_text()
            assert [flag for flag in flags if f'"{flag}"' not in source] == []


@pytest.fixture(scope="module")
def load_once():
    """Most pages name one model from the hub, and loading it would be most of their cost."""
    load, loaded = api._load, {}

    def loader(name, budget, /, **options):
        if Path(name).exists() or "adapters" in options:  # Each page has its own files.
            return load(name, budget, **options)
        if (key := (name, repr(options))) not in loaded:
            loaded[key] = load(name, budget, **options)
        return loaded[key]

    return loader


@contextmanager
def serving(arguments, monkeypatch):
    """`tenuto serve` on a thread of this process, which spares it the imports. Gives its port."""
    started, levels = Future(), {name: logging.getLogger(name).level for name in LOGS}

    def run(app, listener, drain):
        server = process.EmbeddedServer(process.configure(app, drain))
        process.listen(listener)
        started.set_result((server, listener.getsockname()[1]))
        server.run([listener])

    monkeypatch.setattr(process, "run", run)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # A served file adds its folder.
    command = ["serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(get_command(app).main, command, standalone_mode=False)
        wait([started, ended], return_when=FIRST_COMPLETED)
        assert started.done(), ended.result()
        server, port = started.result()
        try:
            yield port
        finally:
            server.stop()
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)
        ended.result()


class Reader:
    """Follows a page as a person would, with its server on a free port in place of 8000."""

    def __init__(self, monkeypatch, stack):
        self._monkeypatch, self._stack = monkeypatch, stack
        self._names, self._port = {"__name__": "__main__"}, None

    def python(self, code):
        exec(self._with_port(code), self._names)

    def sh(self, script):
        for command, words in commands_of(script):
            if SET_UP.match(re.sub(r"^([A-Z_]+=\S* +)*", "", command)):
                continue
            match words:
                case ["export", *settings]:
                    for setting in settings:
                        self._monkeypatch.setenv(*setting.split("=", 1))
                case ["tenuto", "serve", *arguments]:
                    self._stack.close()
                    self._port = self._stack.enter_context(serving(arguments, self._monkeypatch))
                case ["tenuto", *arguments] if not {"|", "<", ">", "&&"} & set(words):
                    # In this process, which has spent the seconds on imports already.
                    done = CliRunner().invoke(app, arguments, "/stats\n", catch_exceptions=False)
                    assert done.exit_code == 0, done.output
                case _:
                    self._bash(command)

    def _bash(self, command):
        if "curl" in command and not shutil.which("curl"):
            pytest.skip("curl is not installed")
        script = 'curl() { command curl -sS --fail-with-body "$@"; }\n' + self._with_port(command)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        assert done.returncode == 0, (command, done.stdout, done.stderr)

    def _with_port(self, code):
        if not PORT.search(code):
            return code
        assert self._port, "no block before this one starts a server"
        return PORT.sub(lambda address: address[0].replace("8000", str(self._port)), code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_name_only_what_exists(page):
    for language, code, _ in blocks_of(page):
        if language == "python":
            compile(code, page.name, "exec")
        else:
            for _, words in commands_of(code):
                check(words)


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_a_page_opens_with_an_example_that_is_run(page):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        excuse, _, language, code = block.groups()
        commands = [command for command, _ in commands_of(code)] if language == "sh" else []
        if not excuse and (language == "python" or not all(map(SET_UP.match, commands))):
            assert len(text[: block.start()].split()) < 120
            return
    pytest.fail("it has none")


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, load_once, request, tmp_path, monkeypatch):
    blocks = [(language, code) for language, code, is_run in blocks_of(page) if is_run]
    everything = "".join(code for _, code in blocks)
    assert not re.search(r"s3://|ray://|rtsp://|--ray-address", everything), "mark it as not run"
    for name, write in FILES.items():
        if name in everything:
            write(tmp_path / name, request)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "_load", load_once)
    monkeypatch.setenv("no_proxy", f"localhost,127.0.0.1,{os.environ.get('no_proxy', '')}")
    with ExitStack() as stack:
        reader = Reader(monkeypatch, stack)
        for language, code in blocks:
            getattr(reader, language)(code)


def test_links_between_pages_resolve():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for target, section in links:
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name} links to {target}"
            if section:
                headings = re.findall(r"(?m)^#+ (.*)", file.read_text(encoding="utf-8").lower())
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert section in anchors, f"{page.name} links to {target}#{section}"


def test_the_table_of_memory_follows_from_published_shapes(shared):
    page = (ROOT / "docs/memory.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"(?m)^\| (\S+) (\| [\d.]+ \|.*)", page))
    del rows["SmolLM2-135M"]  # The page's own example has its shapes.
    assert len(rows) > 5
    for name, cells in rows.items():
        (config,) = (shared / "models" / "configs").glob(f"*{name}*.json")
        assert cells == memory.cells(config), name


def test_troubleshooting_quotes_real_messages():
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", page)
    texts = "\n".join(
        node.value
        for file in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    assert quoted and [message for message in quoted if message not in texts] == []
