import shutil

import pytest
import torch

from tenuto.models.hub import find_folder
from tenuto.models.speech.voice import Voice
from tests.speech.support import VOICE, WHISPER


@pytest.fixture(scope="session")
def voice():
    if not shutil.which("espeak-ng"):
        pytest.skip("the espeak-ng program is absent")
    return Voice(VOICE)


@pytest.fixture(scope="session")
def whisper():
    from tenuto.models.speech.whisper import Whisper

    return Whisper(find_folder(WHISPER))


@pytest.fixture(scope="session")
def toy_whisper(tmp_path_factory):
    """Random weights, narrow enough to run hundreds of times. It hears four tokens in anything."""
    from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

    from tenuto.models.speech.whisper import Whisper

    folder, real = tmp_path_factory.mktemp("whisper"), find_folder(WHISPER)
    for name in ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"):
        shutil.copy(real / name, folder)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    torch.manual_seed(0)
    network = WhisperForConditionalGeneration(
        WhisperConfig(d_model=8, max_target_positions=8, **both)
    )
    network.generation_config = GenerationConfig.from_pretrained(real)
    network.save_pretrained(folder)
    return Whisper(folder)
