"""The files that the manual's examples take for granted, by name."""

import json
import shutil
import subprocess

import av
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.dreamzero.vectors import Vectors


def photo(path, request):
    Image.new("RGB", (96, 64), "red").save(path)


def clip(path, request):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=1, width=96, height=64)
        for colour in ("red", "blue"):
            frame = av.VideoFrame.from_image(Image.new("RGB", (96, 64), colour))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def question(path, request):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    words = "What is the capital of France?"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, words], check=True)


def keys(path, request):
    path.write_text("sk-ada\nsk-bob\n")


def adapter(path, request):
    """A LoRA of SmolLM2-135M's queries, as PEFT saves one."""
    path.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (path / "adapter_config.json").write_text(json.dumps(config | {"task_type": "CAUSAL_LM"}))
    generator, prefix = torch.Generator().manual_seed(0), "base_model.model.model.layers"
    tensors = {
        f"{prefix}.{layer}.self_attn.q_proj.{name}.weight": torch.randn(shape, generator=generator)
        / 50
        for layer in range(30)
        for name, shape in (("lora_A", (4, 576)), ("lora_B", (576, 4)))
    }
    save_file(tensors, path / "adapter_model.safetensors")


def dreamzero(path, request):
    Vectors(request.getfixturevalue("shared") / "dreamzero" / "vectors").shrunk_checkpoint(path)


FILES = {
    "photo.jpg": photo,
    "clip.mp4": clip,
    "question.wav": question,
    "keys.txt": keys,
    "my-adapter": adapter,
    "dreamzero": dreamzero,
}
