"""Helpers for batched work on a device. A batch is a named tuple of tensors with one row for each sample."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


def move_to_device[Network: nn.Module](network: Network, device: torch.device) -> Network:
    """Move `network` to `device`, in the memory format in which its convolutions are fastest."""
    return network.to(device).to(memory_format=torch.channels_last)


def get_chunk_size(device: torch.device) -> int:
    """Return the number of faces to process at once outside training. A CPU is faster if they fit in its cache."""
    return 256 if device.type == "cuda" else 16


def concatenate_batches[Batch: tuple[Tensor, ...]](batches: Sequence[Batch]) -> Batch:
    return type(batches[0])(*(torch.cat(tensors) for tensors in zip(*batches, strict=True)))


def split_batch[Batch: tuple[Tensor, ...]](batch: Batch, count: int) -> Iterator[Batch]:
    """Yield `count` interleaved parts, so that effects which apply to a range of rows reach each part."""
    for index in range(count):
        yield type(batch)(*(tensor[index::count].contiguous() for tensor in batch))
