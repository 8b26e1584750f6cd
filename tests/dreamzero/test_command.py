from unittest.mock import Mock

import typer
from typer.testing import CliRunner

import tenuto
from tenuto.cli.serve import serve
from tenuto.serve import process
from tests.dreamzero.checkpoints import observe


def test_serve_gives_the_policy_its_options(checkpoint, monkeypatch):
    options = {"dtype": "bfloat16", "kv_dtype": "float32", "schedule": "mask6", "keep_video": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    served = []

    def play(engine):
        robot = engine.session()
        actions = [robot.send(observe(i)).actions.tolist() for i in range(2)]
        return actions, len(robot.view("predicted")), engine.model.identity

    monkeypatch.setattr("tenuto.serve.create_app", lambda e, **_: served.append(play(e._engine)))
    monkeypatch.setattr(process, "run", Mock())
    command = typer.Typer()
    command.command()(serve)
    arguments = [str(checkpoint), "--port=0", "--streaming-vae", *flags]
    CliRunner().invoke(command, arguments, catch_exceptions=False)
    with tenuto.Engine(checkpoint, streaming_vae=True, **options) as engine:
        assert served == [play(engine)]
