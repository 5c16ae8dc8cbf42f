"""Non-maximum suppression."""

import torch

from torch_weft.dispatch.tensors import DEVICE

_FEWEST_BOXES = 64


def nms(boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """Non-maximum suppression. It reads the size of its result.

    `boxes` is `[N, 4]`, each row `(x1, y1, x2, y2)`, and `scores` is `[N]`. A box is dropped if its
    intersection over union with a better box that is kept is greater than `iou_threshold`.
    Returns the int64 indices of the boxes that are kept, best first.
    """
    order, kept = _suppress(boxes, scores, iou_threshold, scores.numel())
    return order[kept].to(boxes.device)


def nms_padded(
    boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float, max_output_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `max_output_size` indices of `nms`, padded with -1, and how many are real.

    Its shapes do not depend on the data, so it reads nothing from the device.
    """
    if max_output_size < 0:
        raise ValueError(f"max_output_size must not be negative, got {max_output_size}")
    order, kept = _suppress(boxes, scores, iou_threshold, max_output_size)
    places = torch.nonzero_static(kept, size=max_output_size, fill_value=-1).squeeze(1)
    indices = torch.constant_pad_nd(order, (0, 1), -1)[places]
    return indices.to(boxes.device), kept.sum().to(boxes.device)


def _suppress(
    boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float, limit: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices of all boxes, best first, and a mask of those among them that are kept."""
    if boxes.ndim != 2 or boxes.shape[1] != 4 or scores.shape != boxes.shape[:1]:
        raise RuntimeError(
            f"nms takes boxes of shape [N, 4] and scores of shape [N], got {list(boxes.shape)} "
            f"and {list(scores.shape)}"
        )
    if not boxes.is_floating_point():
        raise RuntimeError(f"nms takes floating-point boxes, got {boxes.dtype}")
    if boxes.device != scores.device:
        raise RuntimeError(f"the boxes are on {boxes.device}, but the scores on {scores.device}")
    count = len(boxes)
    order = scores.detach().to(DEVICE).argsort(descending=True, stable=True)
    # Every image has another number of boxes. Rounding it up lets them share a few programs.
    rounded = max(_FEWEST_BOXES, 1 << (count - 1).bit_length())
    ranked = torch.constant_pad_nd(boxes.detach().to(DEVICE)[order], (0, 0, 0, rounded - count))
    return order, torch.ops.weft.nms_mask(ranked, count, float(iou_threshold), limit)[:count]
