"""The files that the manual's examples take for granted, by name."""

import json
import shutil
import subprocess

import av
import pytest
import torch
from gguf import GGMLQuantizationType
from PIL import Image
from safetensors.torch import save_file

from tests.dreamzero import checkpoints
from tests.gguf_files import write_gguf
from tests.video_generation import tiny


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
    write_lora(path, layers=30, width=576)  # SmolLM2-135M's sizes


def write_lora(folder, *, layers, width, seed=0):
    """A random adapter of a Llama's queries, as PEFT saves one."""
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"task_type": "CAUSAL_LM"}))
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for layer in range(layers):
        for name, shape in (("lora_A", (4, width)), ("lora_B", (width, 4))):
            key = f"base_model.model.model.layers.{layer}.self_attn.q_proj.{name}.weight"
            tensors[key] = torch.randn(shape, generator=generator) / width**0.5
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def dreamzero(path, request):
    checkpoints.tiny_checkpoint(path)


def served_model(path, request):
    path.parent.mkdir()
    shutil.copy(request.config.rootpath / "examples" / path.name, path)


def gguf_file(path, request):
    write_gguf(request.getfixturevalue("tiny_folder"), path, type=GGMLQuantizationType.Q4_0)


def wan(path, request):
    tiny.write_wan(path)


def causal_weights(path, request):
    path.parent.mkdir()
    tiny.write_generator(path, tiny.transformer(seed=1))


FILES = {
    "model-Q4_0.gguf": gguf_file,
    "examples/served_model.py": served_model,
    "photo.jpg": photo,
    "clip.mp4": clip,
    "question.wav": question,
    "keys.txt": keys,
    "my-adapter": adapter,
    "dreamzero": dreamzero,
    "wan-1.3b": wan,
    "checkpoints/self_forcing_dmd.pt": causal_weights,
}
