"""The student of the Colored-MNIST benchmark, and an example of a network for `resectd --factory`."""

from collections import OrderedDict

from torch import nn


def lenet() -> nn.Module:
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 20, 5),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(20, 50, 5),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        hidden=nn.Linear(800, 500),
        relu3=nn.ReLU(),
        scores=nn.Linear(500, 10),
    )
    return nn.Sequential(layers)
