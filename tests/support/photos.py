"""Image files as people have them, and a small model of transformers to classify them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageOps

NAMES = ["ant", "<b>bee", "cat"]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def photo(rng, least=40, most=120):
    """Smooth, of a random size."""
    small = Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8))
    return small.resize(tuple(rng.integers(least, most, 2).tolist()), Image.Resampling.BICUBIC)


def write_photos(folder, count, seed=0):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        photo(rng).save(folder / f"{number:03}.jpg", quality=90)
    return sorted(folder.iterdir())


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def odd_files():
    """By name, one file in each mode and orientation that a client may send."""
    image = photo(np.random.default_rng(1)).resize((83, 50))
    alpha = Image.linear_gradient("L").resize(image.size)
    files = {
        "grey.jpg": encoded(image.convert("L"), "JPEG"),
        "one-bit.png": encoded(image.convert("1"), "PNG"),
        "palette.png": encoded(image.convert("P"), "PNG"),
        "palette-clear.png": encoded(image.convert("P"), "PNG", transparency=bytes(range(200))),
        "cmyk.jpg": encoded(image.convert("CMYK"), "JPEG"),
        "progressive.jpg": encoded(image, "JPEG", progressive=True),
        "clear.png": encoded(Image.merge("RGBA", [*image.split(), alpha]), "PNG"),
        "clear.webp": encoded(Image.merge("RGBA", [*image.split(), alpha]), "WEBP"),
        "grey-clear.png": encoded(Image.merge("LA", [image.convert("L"), alpha]), "PNG"),
    }
    for orientation in range(2, 9):
        (exif := Image.Exif())[0x0112] = orientation
        kind = ("JPEG", "PNG", "WEBP")[orientation % 3]
        files[f"turned-{orientation}.{kind.lower()}"] = encoded(image, kind, exif=exif)
    return files


def png_that_claims(width, height):
    """A header of any size, over a few pixels."""
    content = bytearray(encoded(Image.new("RGB", (4, 4)), "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def by_pillow(content):
    """[3, 8, 8], as the bundle of the fixture `pictures` is to take a file."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    image = image.convert("RGBA").convert("RGB").resize((10, 10), Image.Resampling.BICUBIC)
    return np.float32(np.asarray(image)[1:9, 1:9].transpose(2, 0, 1) / 255 - 0.5)


def instances(files):
    return {"instances": [{"b64": base64.b64encode(each).decode()} for each in files]}


def small_resnet(**settings):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = {"id2label": dict(enumerate(NAMES))} | settings
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **settings
    )
    return transformers.ResNetForImageClassification(config).eval()


def processor(kind="ConvNext", **settings):
    """By default as microsoft/resnet-50 has it, at an eighth of the size."""
    import transformers

    usual = {"size": {"shortest_edge": 28}, "crop_pct": 0.875, "image_mean": MEAN, "image_std": STD}
    return getattr(transformers, f"{kind}ImageProcessorPil")(**(settings or usual))


def save_pretrained(folder, model, image_processor, paths):
    """With the classes balanced on these photos."""
    import torch

    images = [Image.open(path).convert("RGB") for path in paths]
    pixels = image_processor(images, return_tensors="pt")["pixel_values"].float()
    last = [each for each in model.modules() if isinstance(each, torch.nn.Linear)][-1]
    with torch.no_grad():
        last.weight /= model(pixels).logits.std(0)[:, None]
        last.bias -= model(pixels).logits.mean(0)
    model.save_pretrained(folder)
    image_processor.save_pretrained(folder)
    return folder


def pipeline_logits(model, images):
    """From transformers' own pipeline, in the order of the classes."""
    import transformers

    pipeline = transformers.pipeline("image-classification", model=str(model), device="cpu")
    order = list(pipeline.model.config.id2label.values())
    images = [each if isinstance(each, Image.Image) else str(each) for each in images]
    results = pipeline(images, function_to_apply="none", top_k=len(order))
    scores = [{each["label"]: each["score"] for each in result} for result in results]
    return np.array([[each[name] for name in order] for each in scores])
