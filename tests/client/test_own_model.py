"""`tenuto serve file.py:Name`. The manual's page runs the command itself."""

import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tenuto
from tenuto.cli import app
from tenuto.serve import process
from tenuto.serve.own_model import OwnModel

ROOT = Path(__file__).parents[2]
SOURCE = """
from __future__ import annotations
import dataclasses
from my_neighbour import Base, Model

@dataclasses.dataclass
class Size:
    width: int

class Sized(Base):
    def __init__(self, width, label="", device="cpu", extra=1):
        self.given = Size(width), label, device, extra

class Half(Model):
    pass

def make():
    return Sized(1)

made, number = Sized(2), 3
"""


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Runs the command up to where it would listen, and gives the model."""
    (tmp_path / "my_models.py").write_text(SOURCE, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "my_neighbour.py").write_text(
        "from examples.served_model import Model, Smoother as Base"
    )
    (tmp_path / "queue.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    models = []

    def remember(self, options, load=OwnModel.load):
        models.append(load(self, options))
        return models[-1]

    monkeypatch.setattr(OwnModel, "load", remember)
    monkeypatch.setattr(process, "run", lambda *_: None)

    def serve(*arguments):
        CliRunner().invoke(app, ["serve", *arguments, "--port=0"], catch_exceptions=False)
        return models.pop()

    yield serve
    for name in ("my_models", "my_neighbour"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(("name", "width"), [("my_models.py:make", 1), ("my_models:made", 2)])
def test_a_function_or_a_model_is_served(serve, name, width):
    assert serve(name).given[0].width == width


def test_a_class_gets_its_options(serve, tmp_path):
    options = [f"--model-option={each}" for each in ("width=4", "label=a=b", "extra=null")]
    size, *rest = serve(f"{tmp_path}/my_models.py:Sized", *options, "--device=meta").given
    assert (size.width, type(size).__module__, rest) == (4, "my_models", ["a=b", "meta", None])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("my_models.py", "as in my_models.py:Name"),
        ("absent.py:Name", "no file absent.py"),
        ("absent.module:Name", "no module absent.module"),
        ("queue.py:Name", "rename the file"),
        ("my_models.py:Size0", "its models are Base, Sized, Half"),
        ("my_models.py:Sized", "missing a required argument: 'width'"),
        ("my_models.py:Half", "define its new_state, turn"),
        ("my_models.py:number", "not a model but of type int"),
        ("my_models.py:make --weights=int8", "unexpected keyword argument 'weights'"),
        ("my_models.py:made --device=cpu", "device cannot apply"),
        ("my_models.py:made --model-option=width", "takes NAME=VALUE"),
    ],
)
def test_a_wrong_name_says_what_to_do(serve, arguments, words):
    with pytest.raises(tenuto.TenutoError, match=words):
        serve(*arguments.split())


def test_a_quantisation_tag_is_not_a_models_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    Path("folder/model-Q4_K_M.gguf").touch()
    assert not any(map(OwnModel.named_by, ["folder:Q4_K_M", "owner/name:Q4_K_M", "gpt2"]))


def test_the_manual_shows_the_example_as_it_is():
    code = (ROOT / "examples/served_model.py").read_text().partition("\n\n")[2]
    assert code in (ROOT / "docs/client.md").read_text(encoding="utf-8")
