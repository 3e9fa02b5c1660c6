"""A small biased world of images. Bars lie flat or stand upright, and in training flat ones are red and others blue."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import (
    Dinov2Config,
    Dinov2Model,
    ResNetConfig,
    ResNetForImageClassification,
    ViTImageProcessorPil,
)

from benchmarks.digits import as_examples

SIDE = 12
CLASSES = ("flat", "upright")
COLOURS = torch.tensor([[1.0, 0, 0], [0, 0, 1.0]])[:, :, None, None]
PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": SIDE, "do_normalize": False}
FACTORY = "tests.pictures:Own"


class Own(nn.Module):
    """As people write them: with `view`, a BatchNorm, and a ReLU that works in place."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 12, 3)
        self.relu, self.scores = nn.ReLU(inplace=True), nn.Linear(48, 2)

    def forward(self, images):
        states = self.relu(self.second(self.relu(self.norm(self.first(images)))))
        return self.scores(nn.functional.max_pool2d(states, 4).view(-1, 48))


def bars(count, seed, colours="biased"):
    """Images and their labels. The colours are "biased", "reversed" or "random"."""
    draw, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 2
    ink = torch.zeros(count, 1, SIDE, SIDE)
    for image, label, (at, start) in zip(ink, labels, torch.randint(1, 5, (count, 2), generator=draw), strict=True):
        (image.mT if label else image)[0, 2 * at : 2 * at + 2, start : start + 5] = 1
    shades = {"biased": labels, "reversed": 1 - labels, "random": torch.randint(2, (count,), generator=draw)}
    return ink * COLOURS[shades[colours]], labels


def labelled(count, seed, colours="biased"):
    images, labels = bars(count, seed, colours)
    return list(as_examples(images, label=[CLASSES[label] for label in labels]))


def specks(count, paired=True):
    """Each random pattern in red and in blue."""
    ink = (torch.rand(count, 1, 1, SIDE // 2, SIDE // 2, generator=torch.Generator().manual_seed(0)) < 0.2).float()
    images = (ink.repeat_interleave(2, 3).repeat_interleave(2, 4) * COLOURS).flatten(0, 1)
    pairs = [index // 2 if paired else "" for index in range(2 * count)]
    return list(as_examples(images, label=["red", "blue"] * count, pair=pairs))


def build_patches(count):
    """Pairs of uniform red and blue images, which have no edges."""
    brightness = torch.linspace(0.8, 1, count)[:, None, None, None, None]
    images = (brightness * COLOURS).flatten(0, 1).expand(-1, -1, SIDE, SIDE)
    return list(as_examples(images, label=["red", "blue"] * count, pair=[index // 2 for index in range(2 * count)]))


def logits(model, images):
    output = model(images)
    return getattr(output, "logits", output)


def accuracy(model, colours):
    images, labels = bars(100, 9, colours)
    return (logits(model.eval(), images).argmax(1) == labels).float().mean().item()


def trained(model, colours="biased", steps=40):
    images, labels = bars(256, 1, colours)
    optimiser = torch.optim.Adam(model.train().parameters(), 0.01)
    for rows in torch.randint(256, (steps, 32)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits(model, images[rows]), labels[rows]).backward()
        optimiser.step()
    return model.eval()


def save_own(folder, colours="biased"):
    torch.manual_seed(0)
    save_file(trained(Own(), colours).state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(CLASSES))}))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def save_pretrained(model, folder):
    model.save_pretrained(folder)
    ViTImageProcessorPil.from_dict(dict(PROCESSOR)).save_pretrained(folder)
    return folder


def resnet():
    torch.manual_seed(0)
    shape = {"embedding_size": 12, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}
    return ResNetForImageClassification(ResNetConfig(**shape, id2label=dict(enumerate(CLASSES))))


def save_teacher(folder):
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=2)
    return save_pretrained(Dinov2Model(config), folder)
