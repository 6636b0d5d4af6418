"""Checkpoints as a trainer would write them: the same shapes, with other numbers."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def trained(model, folder, seed):
    shutil.copytree(model, folder)
    generator = torch.Generator().manual_seed(seed)
    for file in sorted(folder.glob("*.safetensors")):
        weights = load_file(file)
        noise = {name: torch.randn(each.shape, generator=generator) for name, each in weights.items()}
        save_file({name: each * (1 + noise[name] / 2) for name, each in weights.items()}, file, {"format": "pt"})
    return folder
