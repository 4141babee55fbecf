"""The demo's data and model.

The data is scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def datasets() -> tuple[TensorDataset, TensorDataset]:
    """Return the training set and the test set. A sample is its index, an 8x8 image and its label."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    train, test = (
        TensorDataset(torch.arange(int(part.sum())), images[part], labels[part])
        for part in (~held_out, held_out)
    )
    return train, test


def convnet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
