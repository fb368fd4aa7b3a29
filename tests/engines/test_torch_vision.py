"""Images on the torch engine, against transformers' own `generate`, on tiny random models."""

from contextlib import aclosing

import pytest
import torch
import transformers as hf

from tests.support.engine_driver import Driver
from tests.support.pictures import noise, text
from tests.support.small_model import question, tokenizer_with
from unspool.broker.store.blobs import split_blobs
from unspool_schemas.images import read_data_url
from unspool_workers.engines.loading import load_engine
from unspool_workers.engines.options import EngineOptions
from unspool_workers.engines.torch import vision
from unspool_workers.engines.torch.vision import SEEING_MODELS
from unspool_workers.generator.plan import image_files, make_plan
from unspool_workers.generator.stored_plan import decode_plan, encode_plan
from unspool_workers.models.base import ImageFile
from unspool_workers.models.hf_model import HfModel
from unspool_workers.models.images import decode
from unspool_workers.runtime.errors import JobFailure, SetupError

pytestmark = pytest.mark.model

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
MARKERS = (
    "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>", "<image>",
    "<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
)  # fmt: skip
# Like many vision models' templates, this one reads only lists of parts.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.3, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
TOWER = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 32, "patch_size": 8, "initializer_range": 0.3,
}  # fmt: skip


def qwen(kind, tokenizer):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    tower = {"depth": 2, "num_heads": 2, "patch_size": 8, "hidden_size": 32, "embed_dim": 32}
    tower |= {"out_hidden_size": 32, "intermediate_size": 16, "deepstack_visual_indexes": [0]}
    names = ("vision_start", "image", "vision_end", "video")
    config = hf.AutoConfig.for_model(
        kind,
        text_config=TEXT | experts | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config=tower | {"initializer_range": 0.3},
        **{f"{n}_token_id": tokenizer.vocab[m] for n, m in zip(names, MARKERS, strict=False)},
    )
    sizes = {"shortest_edge": 256, "longest_edge": 10**6}
    images = hf.Qwen2VLImageProcessor(patch_size=8, size=sizes)
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(kind, "Qwen3VL")
    videos = hf.Qwen3VLVideoProcessor() if name == "Qwen3VL" else hf.Qwen2VLVideoProcessor()
    return config, getattr(hf, name + "Processor")(images, tokenizer, videos), QWEN_IMAGE


def idefics(kind, tokenizer):
    config = hf.AutoConfig.for_model(
        kind,
        text_config=TEXT | {"vocab_size": len(tokenizer)},
        vision_config=TOWER,
        image_token_id=tokenizer.vocab["<image>"],
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = hf.Idefics3ImageProcessor(**sizes)
    return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=4), "<image>"


def llava(kind, tokenizer):
    config = hf.LlavaConfig(
        text_config=TEXT | {"vocab_size": len(tokenizer)},
        vision_config=TOWER,
        image_token_id=tokenizer.vocab["<image>"],
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = hf.LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1)
    return config, processor, "<image>"


def save_tiny(kind, folder):
    tokenizer = tokenizer_with(
        *MARKERS, *(f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7))
    )
    make = qwen if "qwen" in kind else llava if kind == "llava" else idefics
    config, processor, placeholder = make(kind, tokenizer)
    processor.chat_template = tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", placeholder)
    torch.manual_seed(0)
    weights = hf.AutoModelForImageTextToText.from_config(config).eval()
    weights.save_pretrained(folder)
    processor.save_pretrained(folder)
    return weights, processor


async def driver_for(folder, **options):
    return Driver("torch", *await load_engine(EngineOptions(model=str(folder), **options)))


def generated(weights, processor, content, length):
    files = [read_data_url(part["image_url"]["url"])[1] for part in content if "image_url" in part]
    parts = [part if "text" in part else {"type": "image"} for part in content]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    images = [decode(ImageFile("", data)) for data in files]
    inputs = processor(text=[prompt], images=[images] if images else None, return_tensors="pt")
    ids = weights.generate(**inputs, do_sample=False, max_new_tokens=length, eos_token_id=None)
    return inputs["input_ids"][0].tolist(), ids[0, -length:].tolist()


@pytest.mark.parametrize("kind", SEEING_MODELS)
async def test_a_batch_a_takeover_and_a_cached_prefix_all_match_generate(kind, tmp_path):
    weights, processor = save_tiny(kind, tmp_path)
    start = [text("A long look at the harbour. " * 6), noise(0, (96, 64))]
    contents = [
        [*start, text("Or"), noise(1), noise(2, (32, 80)), text("Which?")],
        [*start, text("Or"), noise(3), noise(2, (32, 80)), text("Which?")],  # with the same ids
        [noise(1)],
        [text("No picture.")],
    ]
    expected = [generated(weights, processor, content, 10) for content in contents]
    assert expected[0][1] != expected[1][1]
    driver, fields = await driver_for(tmp_path), {"max_tokens": 10, "ignore_eos": True}
    async with aclosing(driver.engine):
        requests = [await driver.seeing(content, **fields) for content in contents]
        (first,) = await driver.run(requests[0])
        continued = await driver.seeing(contents[0], first.ids[:4], cache_salt="cold", **fields)
        *others, continued = await driver.run(*requests[1:], continued)
    assert [r.prompt.ids for r in requests] == [prompt for prompt, _ in expected]
    assert [reply.ids for reply in (first, *others)] == [ids for _, ids in expected]
    assert continued.ids == first.ids
    assert others[0].cached_tokens == requests[1].prompt.images[1].start


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny("qwen3_vl", path := tmp_path_factory.mktemp("qwen"))
    return path


@pytest.fixture(scope="module")
def model(folder):
    return HfModel(str(folder))


def rendered(model, *messages):
    job, blobs = split_blobs(question("", messages=list(messages)))
    return model.render(job, image_files(job, blobs))


def test_results_keep_their_images_when_they_are_put_in_the_order_of_their_calls(model):
    calls = [{"id": name, "function": {"name": "look"}} for name in "ab"]
    prompt = rendered(
        model,
        {"role": "user", "content": [text(f"Only text: {QWEN_IMAGE}")]},
        {"role": "assistant", "content": QWEN_IMAGE, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [noise(1), text("B")]},
        {"role": "tool", "tool_call_id": "a", "content": [text("A"), noise(0)]},
    )
    files = [read_data_url(noise(seed)["image_url"]["url"])[1] for seed in (0, 1)]
    assert [image.file.data for image in prompt.images] == files
    around = [model.tokenizer.decode(prompt.ids[i.start - 1 : i.end + 1]) for i in prompt.images]
    assert f"A{QWEN_IMAGE}" in around[0] and around[1].endswith(f"{QWEN_IMAGE}B")


async def test_the_options_limit_the_images_and_are_part_of_the_version(folder):
    usual = await driver_for(folder)
    small = await driver_for(folder, max_images=1, mm_processor_kwargs={"max_pixels": 1024})
    large, reduced = [await each.seeing([noise(0, (128, 128))]) for each in (usual, small)]
    assert len(large.prompt.ids) - len(reduced.prompt.ids) == 64 - 4
    assert usual.model.version != small.model.version
    with pytest.raises(JobFailure, match="2 images, and this generator takes 1"):
        await small.seeing([noise(0), noise(1)])
    with pytest.raises(JobFailure, match="cannot take an image of 900 by 1 pixels"):
        await usual.seeing([noise(0, (900, 1))])
    with pytest.raises(SetupError, match=r"no 'max_pixel', only .*max_pixels"):
        await driver_for(folder, mm_processor_kwargs={"max_pixel": 1024})

    job = question("")
    stored = encode_plan(make_plan(job, usual.model, large.prompt))
    with pytest.raises(JobFailure, match="other options for images"):
        decode_plan(stored, job, small.model, 1, reduced.prompt)
    with pytest.raises(JobFailure, match=f"has {len(large.prompt.ids)} tokens"):
        make_plan(job, usual.model.with_overrides(context_length=60), large.prompt)


async def test_an_image_is_remembered_only_for_its_own_tenant_and_salt(folder, monkeypatch):
    driver, decoded = await driver_for(folder), []
    monkeypatch.setattr(vision, "decode", lambda file: decoded.append(file) or decode(file))
    owners = [{}, {"tenant": "a"}, {"tenant": "b"}, {"tenant": "a", "cache_salt": "s"}]
    for fields in owners * 2:
        await driver.seeing([noise(0)], **fields)
    assert len(decoded) == len(owners)
