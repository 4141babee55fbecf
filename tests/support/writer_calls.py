"""A call of each of a writer's `add_*` methods."""

import matplotlib.figure
import numpy as np
import torch

IMAGE = torch.rand(3, 4, 4)
CALLS = {
    "add_scalar": ("scalar", 1.5, 1),
    "add_scalars": ("group", {"a": 1.0, "b": 2.0}, 1),
    "add_tensor": ("tensor", torch.ones(2, 2), 1),
    "add_histogram": ("histogram", np.arange(5), 1),
    "add_histogram_raw": ("raw", 0, 1, 2, 1, 1, [0.5, 1], [1, 1], 1),
    "add_image": ("image", IMAGE, 1),
    "add_images": ("images", IMAGE[None], 1),
    "add_image_with_boxes": ("boxes", IMAGE, torch.tensor([[0.0, 0, 2, 2]]), 1),
    "add_figure": ("figure", matplotlib.figure.Figure((1, 1)), 1),
    "add_video": ("video", IMAGE[None, None], 1),
    "add_audio": ("audio", torch.zeros(1, 100), 1),
    "add_text": ("text", "words", 1),
    "add_graph": (torch.nn.Linear(2, 2), torch.ones(1, 2)),
    "add_embedding": (torch.eye(3), list("abc"), IMAGE.expand(3, 3, 4, 4), 1),
    "add_pr_curve": ("pr", torch.tensor([0, 1]), torch.tensor([0.2, 0.9]), 1),
    "add_pr_curve_raw": ("pr_raw", *[[1.0, 0.0]] * 6, 1, 2),
    "add_custom_scalars": ({"c": {"chart": ["Multiline", ["scalar"]]}},),
    "add_custom_scalars_multilinechart": (["scalar"],),
    "add_custom_scalars_marginchart": (["scalar"] * 3,),
    "add_mesh": ("mesh", torch.ones(1, 3, 3), None, None, None, 1),
    "add_hparams": ({"lr": 0.1}, {"best": 0.5}),
}
