"""Gives new adapters the same first weights in every tool. The peers' environments run this file too."""

import torch


def draw_by_shape(tensor, *arguments, **options):
    """Takes the place of `torch.nn.init.kaiming_uniform_`."""
    generator = torch.Generator().manual_seed(tensor.numel())
    with torch.no_grad():
        return tensor.copy_(0.2 * torch.randn(tensor.shape, generator=generator))
