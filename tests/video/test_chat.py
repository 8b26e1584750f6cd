import asyncio
import base64
import copy
import io
import json
import threading

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

import tenuto
from tenuto.api import load_model
from tenuto.media.video import Video
from tenuto.models.video import album
from tenuto.models.video.recall import Recall
from tenuto.store import Store
from tests.engine.support import GREEDY, assert_empty, bits
from tests.media.clips import clip
from tests.video.tiny import tiny_smolvlm

IMAGE_TOKENS = 16 + 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_smolvlm(tmp_path_factory.mktemp("vlm"), text={"max_position_embeddings": 512})


@pytest.fixture(scope="module")
def loaded(folder):
    return load_model(folder, kv_dtype="float32")


@pytest.fixture
def model(loaded):
    """It counts the images that it encodes."""
    model = copy.copy(loaded)
    model.media, model.encoded = copy.copy(loaded.media), 0
    model.media.tower = copy.copy(loaded.media.tower)

    def encode(fitted):
        model.encoded += len(fitted)
        return loaded.media.tower.encode(fitted)

    model.media.tower.encode = encode
    return model


def picture(seed, shape=(30, 50, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def part(pixels):
    url = "data:image/png;base64," + base64.b64encode(png(pixels)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def test_answers_equal_transformers_on_the_same_prompt(folder, model):
    from transformers import AutoTokenizer, SmolVLMForConditionalGeneration
    from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

    with tenuto.Engine(model) as engine:
        chat = engine.session(system="Watch.")
        chat.observe(picture(0))
        chat.observe([picture(1), picture(2)])
        chat.send("What?", **GREEDY)
        reply = chat.send(["This ", picture(3), " one?"], **GREEDY)
        messages = json.loads(json.dumps(chat.messages))
    assert [each["role"] for each in messages] == ["system", *["user", "assistant"] * 2]
    assert model.encoded == 4

    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    border = "<fake_token_around_image>"
    text = text.replace("<image>", f"{border}<global-img>{'<image>' * 16}{border}")
    prompt = tokenizer.encode(text, add_special_tokens=False)
    processor = SmolVLMImageProcessorPil.from_pretrained(folder, do_image_splitting=False)
    images = processor([[Image.fromarray(picture(i)) for i in range(4)]], return_tensors="pt")
    with torch.no_grad():
        logits = SmolVLMForConditionalGeneration.from_pretrained(folder)(
            input_ids=torch.tensor([prompt + reply.token_ids[:-1]]),
            pixel_values=images["pixel_values"],
        ).logits[0, len(prompt) - 1 :]
    best = logits.log_softmax(-1).max(-1)
    assert (reply.usage.prompt_tokens, reply.token_ids) == (len(prompt), best.indices.tolist())
    assert reply.logprobs == pytest.approx(best.values.tolist(), abs=2e-3)


def test_a_question_computes_none_of_the_frames_that_were_observed(model):
    with tenuto.Engine(model, prefix_cache=False) as engine:
        chat = engine.session()
        seen = [chat.observe(picture(i)) for i in range(3)]
        assert seen[2].prompt_tokens - seen[2].cached_tokens == IMAGE_TOKENS
        reply = chat.send("What?", repetition_penalty=1.2, **GREEDY)
        assert reply.usage.cached_tokens == seen[2].prompt_tokens
        at_once = [*map(picture, range(3)), "What?"]
        assert bits(engine.session().send(at_once, repetition_penalty=1.2, **GREEDY)) == bits(reply)


def test_an_image_is_one_image_in_every_form_and_in_later_requests(model, tmp_path):
    pixels = picture(0)
    (tmp_path / "a.png").write_bytes(png(pixels))
    forms = [pixels, Image.fromarray(pixels), png(pixels), tmp_path / "a.png", part(pixels)]
    with tenuto.Engine(model) as engine:
        replies = []
        for form in forms:
            with engine.session() as chat:
                replies.append(chat.send([form, "What?"], **GREEDY))
        message = {"role": "user", "content": [part(pixels), {"type": "text", "text": "What?"}]}
        with engine.session(messages=[message]) as chat:
            chat.save(tmp_path / "unseen")
        with engine.load(tmp_path / "unseen") as chat:
            replies.append(chat.send(**GREEDY))
        with engine.session() as chat:
            chat.send(["After other words: ", pixels, pixels], **GREEDY)
        assert_empty(engine)
    assert model.encoded == 1
    for reply in replies[1:]:
        assert bits(reply) == bits(replies[0])
        assert reply.usage.cached_tokens == reply.usage.prompt_tokens - 1


def test_reuse_ends_where_images_differ(model):
    pixels, nudged = picture(0), picture(0)
    nudged[3, 3, 0] ^= 1
    with tenuto.Engine(model) as engine:
        images = [pixels, nudged, pixels.reshape(50, 30, 3), picture(1)]
        usages = [engine.session().send([image, "What?"], **GREEDY).usage for image in images]
        assert [usage.cached_tokens for usage in usages] == [0] + [1 + len("User:") + 2] * 3
        assert model.encoded == 4
        engine.session(tenant="other").send([pixels, "What?"], **GREEDY)
        engine.session().send([pixels, "What?"], cache_salt="other", **GREEDY)
        assert model.encoded == 6


def test_text_that_spells_an_image_token_stays_text(model):
    spelt = "<fake_token_around_image><global-img><image>"
    with tenuto.Engine(model) as engine:
        chat = engine.session(system=spelt)
        odd = chat.send([picture(0), spelt], **GREEDY)
        plain = engine.session(system="x" * len(spelt))
        assert plain.send([picture(0), "x" * len(spelt)], **GREEDY).usage.prompt_tokens == (
            odd.usage.prompt_tokens
        )
        assert chat.messages[1]["content"][1] == {"type": "text", "text": spelt}


def test_a_resumed_session_encodes_nothing_again(model, tmp_path):
    with tenuto.Engine(model, store=tmp_path) as engine:
        chat = engine.session("a")
        chat.observe([picture(0), picture(1)])
        expected = chat.fork().send([picture(0), "Again?"], instructions="Hm.", **GREEDY)
    with tenuto.Engine(model, store=tmp_path) as engine:
        reply = engine.session("a").send([picture(0), "Again?"], instructions="Hm.", **GREEDY)
    assert (bits(reply), model.encoded) == (bits(expected), 2)


def test_images_that_a_session_begins_with_are_in_its_budget_and_not_its_manifest(model, tmp_path):
    def asking(seed):
        return [{"role": "user", "content": [part(picture(seed, (200, 200, 3))), "What?"]}]

    store = tmp_path / "store"
    with tenuto.Engine(model, store=store) as engine:
        chat = engine.session("a", messages=asking(0))
        held = engine.stats().resident_bytes
        assert held > len(json.dumps(asking(0)))
        chat.fork("b")
        assert engine.stats().resident_bytes == held
        expected = bits(chat.send(**GREEDY))
        chat.save(tmp_path / "file")
    assert len(json.dumps(Store(store).read("", "a").manifest.info)) < 200
    assert Store(store).gc().chunks_removed == 0
    with tenuto.Engine(model, store=store) as engine:
        with pytest.raises(tenuto.Conflict, match="another messages"):
            engine.session("a", messages=asking(1))
        chats = [engine.session(id, messages=asking(0)) for id in "ab"]
        for chat in (*chats, engine.load(tmp_path / "file")) * 2:
            chat.reset()
            assert bits(chat.send(**GREEDY)) == expected
            chat.suspend()
        assert_empty(engine)


def test_a_clip_gives_a_frame_a_second_and_a_retry_adds_none(model):
    async def main():
        async with tenuto.AsyncEngine(model) as engine:
            chat, video = await engine.session(), clip([i / 4 for i in range(12)])
            first = await chat.observe(video, idempotency_key="k")
            assert (await chat.observe(video, idempotency_key="k"), chat.turns) == (first, 1)
            with pytest.raises(tenuto.Conflict):
                await chat.observe(picture(0), idempotency_key="k")

    asyncio.run(main())
    assert model.encoded == 3


def test_a_long_or_damaged_clip_is_refused(model):
    with tenuto.Engine(model) as engine:
        chat = engine.session(window=128)
        with pytest.raises(tenuto.InvalidInput, match="lasts 600 seconds"):
            chat.observe(clip([0, 1, 599.9], codec="mjpeg"))
        with pytest.raises(tenuto.InvalidInput, match="1 of its frames"):
            chat.observe(clip(range(4), codec="mjpeg", spoil=[1]))
    assert model.encoded == 0


def test_a_turns_limits_are_checked_before_anything_is_decoded(model, monkeypatch):
    monkeypatch.setattr(album, "read_images", None)
    monkeypatch.setattr(album.Video, "frames", None)
    monkeypatch.setattr(album, "MAX_VIDEO_PIXELS", 10_000)
    large = np.broadcast_to(np.uint8(0), (100, 100))
    monkeypatch.setattr(album, "MAX_IMAGE_PIXELS", 100 * large.size)
    with tenuto.Engine(model) as engine:
        chat = engine.session()
        for media, limit in (
            ([large[:1]] * 513, "512 images"),
            ([large] * 101, "pixels of images"),
            ([clip(range(5))], "pixels of video"),
        ):
            for use in (chat.send, chat.observe):
                with pytest.raises(tenuto.InvalidInput, match=limit):
                    use(media)
        with pytest.raises(tenuto.InvalidInput, match="512 images"):
            engine.session(messages=[{"role": "user", "content": [part(picture(0))] * 513}])


@pytest.mark.parametrize("verb", ["observe", "session"])
def test_decoding_ends_when_its_caller_is_cancelled(model, monkeypatch, verb):
    fit, fitted, began, cancelled = model.media.tower.fit, [], threading.Event(), threading.Event()

    def slowly(pixels):
        began.set()
        cancelled.wait(30)
        fitted.append(pixels)
        return fit(pixels)

    async def main():
        async with tenuto.AsyncEngine(model) as engine:
            chat, video = await engine.session(), clip(range(9))
            messages = [{"role": "user", "content": [part(picture(n)) for n in range(9)]}]
            use = chat.observe(video) if verb == "observe" else engine.session(messages=messages)
            task = asyncio.create_task(use)
            assert await asyncio.to_thread(began.wait, 30)
            task.cancel()
            cancelled.set()
            with pytest.raises(asyncio.CancelledError):
                await task

    monkeypatch.setattr(model.media.tower, "fit", slowly)
    asyncio.run(main())
    assert 0 < len(fitted) < 5


def test_bad_media_is_refused_and_changes_nothing(model):
    remote = {"type": "image_url", "image_url": {"url": "photo.png"}}
    with tenuto.Engine(model) as engine:
        chat = engine.session()
        for media in ("photo.png", [], [picture(0), "text"], png(picture(0))[:99], 7, remote):
            with pytest.raises(tenuto.InvalidInput):
                chat.observe(media)
        with pytest.raises(tenuto.InvalidInput, match="holds no image"):
            chat.send([{"type": "image", "id": "0" * 64}])
        with pytest.raises(tenuto.InvalidInput, match="user messages"):
            chat.send(messages=[{"role": "system", "content": [part(picture(0))]}])
        with pytest.raises(tenuto.ContextOverflow, match="30 images"):
            chat.observe([picture(i) for i in range(30)])
        assert (chat.turns, model.encoded) == (0, 0)


@pytest.mark.parametrize("start", ["", '\ufeff<?xml version="1.0"?>\n<!-- A logo -->\n'])
def test_an_svg_is_refused_by_name_in_every_form(model, tmp_path, start):
    drawing = f'{start}<svg xmlns="http://www.w3.org/2000/svg" width="8" height="8"/>'.encode()
    (path := tmp_path / "logo").write_bytes(drawing)
    url = "data:image/svg+xml;base64," + base64.b64encode(drawing).decode()
    with tenuto.Engine(model) as engine:
        for media in (drawing, path, {"type": "image_url", "image_url": {"url": url}}):
            with pytest.raises(tenuto.InvalidInput, match=r"SVG.*as PNG"):
                engine.session().send([media, "What?"])
    with pytest.raises(tenuto.InvalidInput, match=r"SVG.*as PNG"):
        Video(path)


def test_a_text_model_refuses_media(tiny_model):
    with tenuto.Engine(tiny_model) as engine:
        with pytest.raises(tenuto.InvalidInput, match="only text"):
            engine.session().observe(picture(0))
        for media in (picture(0), part(picture(0))):
            with pytest.raises(tenuto.InvalidInput, match="no other kind"):
                engine.session().send([media, "What?"])


def test_an_endless_stream_stays_flat_and_resumes_with_the_same_bits(model, tmp_path):
    with tenuto.Engine(model, keep_turns=1) as engine:
        chat, sizes = engine.session(window=128), []
        for index in range(100):
            usage = chat.observe(picture(index))
            stats = engine.stats()
            sizes.append(stats.resident_bytes + stats.cached_bytes)
        assert usage.prompt_tokens - usage.cached_tokens == IMAGE_TOKENS
        assert max(sizes[70:]) <= 1.02 * max(sizes[:70])
        assert len(chat.messages[0]["content"]) == len(chat.view("images")) <= 6
        chat.save(tmp_path / "file")
        twin = engine.load(tmp_path / "file")
        replies = [each.send("What?", **GREEDY) for each in (chat, twin)]
        assert bits(replies[0]) == bits(replies[1])
        assert replies[0].dropped_tokens > 90 * IMAGE_TOKENS
    assert model.encoded == 100


def test_a_recalled_frame_is_not_encoded_again_and_leaves_no_trace(model, monkeypatch):
    def first_frame(self, frames, question):  # Random weights match no frame to any question.
        return [frames.view()[0][1]] if question == "First?" else []

    monkeypatch.setattr(Recall, "search", first_frame)
    say_a = GREEDY | {"logit_bias": {model.tokenizer.encode("a")[0]: 100}}
    with tenuto.Engine(model) as engine:
        chats = [engine.session(window=160), engine.session(window=160, recall=0)]
        extra = []
        for frames in (range(2), range(2, 14)):
            for chat in chats:
                chat.observe(list(map(picture, frames)))
            encoded = model.encoded
            recalling, plain = (chat.send("First?", **say_a) for chat in chats)
            extra.append(recalling.usage.prompt_tokens - plain.usage.prompt_tokens)
            assert model.encoded == encoded
        assert extra == [0, IMAGE_TOKENS]
        assert recalling.logprobs != plain.logprobs
        recalling, plain = (chat.send("And now?", **GREEDY) for chat in chats)
        assert bits(recalling) == bits(plain)
        chats[0].observe(picture(0))
        assert model.encoded == encoded


def test_recall_bounds_the_frames_and_needs_a_window(model, tmp_path):
    with tenuto.Engine(model) as engine:
        for settings in ({"recall": 4}, {"window": 128, "recall": -1}):
            with pytest.raises(tenuto.InvalidInput, match="recall"):
                engine.session(**settings)
        chat = engine.session(window=128, recall=3)
        chat.observe(list(map(picture, range(5))))
        assert len(chat.view("frames")) == 3
        engine.session(window=128, recall=0).save(tmp_path / "file")
        assert engine.load(tmp_path / "file").send([picture(0), "?"], **GREEDY).token_ids


def test_the_real_model_reads_a_sign_that_has_left_its_window():
    def sign(text):
        image = Image.new("RGB", (512, 512), "darkgreen")
        font = ImageFont.load_default(72)
        ImageDraw.Draw(image).text((256, 256), text, "white", font, "mm", align="center")
        return image

    with tenuto.Engine("HuggingFaceTB/SmolVLM2-256M-Video-Instruct") as engine:
        chat = engine.session(window=192)
        for text in ("MUSEUM\n62 miles", "FOREST\n17 miles", "LAKE\n45 miles", "FARM\n30 miles"):
            chat.observe(sign(text))
        assert len(chat.messages[0]["content"]) < 4
        reply = chat.send("How many miles is it to the museum?", temperature=0, max_tokens=16)
    assert "62" in reply.text


def test_a_frame_waits_for_no_room_for_a_reply(model):
    with tenuto.Engine(model) as engine:
        camera = engine.session(window=512)
        frame = camera._verb("observe")((picture(0),), {}, False, None).task
        question = camera._turn("What?", {}, streaming=False).task
    assert frame.headroom < question.headroom - model.cache.growth(model.decoder, 256)


def test_a_tool_can_return_an_image(model):
    call = {"id": "a", "function": {"name": "look", "arguments": {}}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    with tenuto.Engine(model) as engine:
        results = [{"role": "tool", "content": ["Here:", part(picture(n))]} for n in (0, 1)]
        replies = [engine.session().send(messages=[*messages, r], **GREEDY) for r in results]
    assert model.encoded == 2 and replies[0].logprobs != replies[1].logprobs
