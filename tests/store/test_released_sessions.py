"""A session of each kind as format 1's release stored it. Never regenerate or edit the files.

`python -m tests.store.test_released_sessions FOLDER` wrote them, with their models.
"""

import json
import re
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

import tenuto
from tenuto.store import Store, inspection
from tests.speech.support import VOICE, WHISPER, recorded

FILES = Path(__file__).with_name("format_1") / "kinds"
# Replies of ASCII letters come back from the template as the tokens that were generated.
LETTERS = dict.fromkeys(range(67, 93), 50)
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logit_bias": LETTERS}
# Their stored caches are of another dtype and layout, so they are computed again, once.
NOW_FUSED = ("qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma4")
CHATS = {
    # The kind's model, and its session's settings.
    "chat": ("llama", {"system": "Be brief."}),
    "keys": ("llama", {}),
    "window": ("llama", {"system": "Be brief.", "window": 128}),
    "adapter": ("llama", {"adapter": "tuned", "adapter_scale": 0.5}),
    "speech": ("llama", {}),
    "sliding": ("gemma3", {}),
    "video": ("smolvlm", {"window": 160, "recall": 4}),
    # These were stored by the general path.
    "hybrid": ("lfm2", {}),
    **{name: (name, {}) for name in NOW_FUSED},
}


def chat_engine(kind, files, store):
    options = {}
    if kind == "adapter":
        options = {"adapters": {"tuned": files / "models" / "adapter"}}
    if kind == "speech":
        if not shutil.which("espeak-ng"):
            pytest.skip("the espeak-ng program is absent")
        options = {"listen": WHISPER, "voice": VOICE}
    model = files / "models" / CHATS[kind][0]
    return tenuto.Engine(model, store=store, prefix_cache=False, device="cpu", **options)


def ask(chat, kind, turn):
    content = f"Question {turn}, about the sea."
    if kind == "video":
        content = [picture(turn), content]
    if kind == "speech" and turn == 0:
        content = recorded("What is the capital of France?")
    key = {"idempotency_key": f"key-{turn}"} if kind == "keys" else {}
    return chat.send(content, **GREEDY, **key)


def picture(seed, shape=(24, 32, 3)):
    return np.random.RandomState(seed).randint(0, 256, shape, np.uint8)


def opened(kind, tmp_path):
    store = shutil.copytree(FILES / kind, tmp_path / "store")
    assert [verdict.problems for verdict in inspection.verify(Store(store))] == [[]]
    return store, json.loads((FILES / f"{kind}.json").read_text())


def assert_same_reply(reply, expected, tolerance):
    assert (reply.text, reply.token_ids) == (expected["text"], expected["token_ids"])
    assert reply.usage.prompt_tokens == expected["usage"]["prompt_tokens"]
    assert reply.logprobs == pytest.approx(expected["logprobs"], abs=tolerance)


@pytest.mark.parametrize("kind", CHATS)
def test_a_chat_goes_on_as_the_release_did(kind, tmp_path):
    store, expected = opened(kind, tmp_path)
    # Kernels may change, so the last bits may too. The first of these computed in bfloat16, and the
    # second, whose scores are not divided, had float32 keys.
    tolerance = {"qwen3_moe": 0.15, "gemma4": 0.05}.get(kind, 0.02)
    with chat_engine(kind, FILES, store) as engine:
        chat = engine.session("ada", create=False)
        assert (chat.turns, chat.messages) == (3, expected["messages"])
        assert chat.fork(at=2).messages == expected["earlier messages"]
        if kind == "video":
            assert len(chat.view("frames")) == 3
        reply = ask(chat, kind, 3)
        assert_same_reply(reply, expected["replies"][3], tolerance)
        if kind not in NOW_FUSED:
            assert reply.usage.cached_tokens >= expected["replies"][3]["usage"]["cached_tokens"] > 0
    with chat_engine(kind, FILES, store) as engine:
        chat = engine.session("ada", create=False)
        assert_same_reply(reply := ask(chat, kind, 4), expected["replies"][4], tolerance)
        assert reply.usage.cached_tokens > 0
        chat.rewind(to=2)
        assert_same_reply(ask(chat, kind, 2), expected["replies"][2], tolerance)


def test_a_retry_gives_the_stored_reply(tmp_path):
    store, expected = opened("keys", tmp_path)
    with chat_engine("keys", FILES, store) as engine:
        chat = engine.session("ada", create=False)
        for turn in range(3):
            assert_same_reply(ask(chat, "keys", turn), expected["replies"][turn], 0)
        assert (chat.turns, engine.stats().computed) == (3, 0)
        with pytest.raises(tenuto.Conflict, match="another request"):
            chat.send("Something else.", idempotency_key="key-0")


def robot_engine(shared, folder, store):
    """The reference checkpoint over smaller views. Its prompts and inputs are this file's own."""
    source = shared / "dreamzero" / "vectors" / "checkpoint"
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    config = json.loads((folder / "config.json").read_text())
    config["action_head_cfg"]["config"]["diffusion_model_cfg"]["text_len"] = 64
    (folder / "config.json").write_text(json.dumps(config))
    views = folder / "experiment_cfg" / "conf.yaml"
    views.write_text(re.sub(r"(image_resolution_\w+): \d+", r"\1: 8", views.read_text()))
    prompts = {"template": "Do this: {instruction}", "negative": "Blurred."}
    return tenuto.Engine(folder, store=store, prompts=prompts, schedule="mask5", device="cpu")


def act(robot, turn):
    cameras = ("exterior_image_0_left", "exterior_image_1_left", "wrist_image_left")
    shape = (4, 180, 320, 3) if turn else (180, 320, 3)
    observation = {
        **{f"observation/{name}": picture(3 * turn + i, shape) for i, name in enumerate(cameras)},
        "observation/joint_position": np.linspace(-1, 1, 7, dtype=np.float32) / (turn + 1),
        "observation/gripper_position": np.array([0.25], np.float32),
        "prompt": "lift the cup",
    }
    return robot.send(observation).actions


def test_a_robot_goes_on_as_the_release_did(shared, tmp_path):
    store, expected = opened("robot", tmp_path)
    with robot_engine(shared, tmp_path / "checkpoint", store) as engine:
        robot = engine.session("arm", create=False)
        assert robot.turns == 2
        np.testing.assert_allclose(act(robot, 2), expected["actions"][1], atol=1e-3)
        robot.rewind(to=1)
        np.testing.assert_allclose(act(robot, 1), expected["actions"][0], atol=1e-3)


def write_models(folder):
    from tests.families.checkpoints import save_adapter, tiny_general
    from tests.tiny_models import tiny_checkpoint
    from tests.video.tiny import tiny_smolvlm

    small = {"hidden_size": 32, "intermediate_size": 32, "tie_word_embeddings": True}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_checkpoint(folder / "llama", "llama", **small, num_hidden_layers=1)
    save_adapter(folder / "llama", folder / "adapter")
    (folder / "adapter" / "README.md").unlink()
    config = folder / "adapter" / "adapter_config.json"
    config.write_text(config.read_text().replace(str(folder / "llama"), "llama"))
    tiny_checkpoint(folder / "gemma3", "gemma3", **small, num_hidden_layers=2, head_dim=16)
    text = small | {"num_hidden_layers": 1, "tie_word_embeddings": False}
    tiny_smolvlm(folder / "smolvlm", text=text, num_hidden_layers=1, intermediate_size=32)
    tiny_general(folder / "lfm2", "lfm2", **small)

    small |= {"head_dim": 16}
    experts = {"num_experts": 4, "moe_intermediate_size": 16}
    routed = experts | {"num_experts_per_tok": 2}
    delta = {"layer_types": ["linear_attention", "full_attention"]}
    delta |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    delta |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    shared_expert = {"shared_expert_intermediate_size": 16}
    gemma = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40}
    gemma |= {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    gemma |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
    gemma |= experts | {"enable_moe_block": True, "top_k_experts": 2}
    tiny_general(folder / "qwen3_moe", "qwen3_moe", dtype=torch.bfloat16, **small, **routed)
    tiny_general(folder / "qwen3_5", "qwen3_5_text", **small, **delta)
    tiny_general(
        folder / "qwen3_5_moe", "qwen3_5_moe_text", **small, **delta, **routed, **shared_expert
    )
    tiny_general(folder / "gemma4", "gemma4_text", **small, **gemma)


def write_files(folder, shared):
    write_models(folder / "models")
    expected = {}
    for kind, (_, settings) in CHATS.items():
        with chat_engine(kind, folder, folder / kind) as engine:
            chat = engine.session("ada", **settings)
            replies = [ask(chat, kind, turn) for turn in range(3)]
            later = chat.fork()
            replies += [ask(later, kind, turn) for turn in (3, 4)]
            fields = ("text", "token_ids", "logprobs", "usage")
            expected[kind] = {
                "messages": chat.messages,
                "earlier messages": chat.fork(at=2).messages,
                "replies": [{name: asdict(each)[name] for name in fields} for each in replies],
            }
    with (
        tempfile.TemporaryDirectory() as scratch,
        robot_engine(shared, Path(scratch) / "checkpoint", folder / "robot") as engine,
    ):
        robot = engine.session("arm")
        actions = [act(robot, 0), act(robot, 1), act(robot.fork(), 2)]
        expected["robot"] = {
            "actions": [each.astype(float).round(5).tolist() for each in actions[1:]]
        }
    for kind, results in expected.items():
        Store(folder / kind).gc()
        (folder / f"{kind}.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    write_files(Path(sys.argv[1]).resolve(), Path(__file__).resolve().parents[3] / "shared")
