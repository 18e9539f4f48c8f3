"""Operators on boxes and sampling grids. Most adjust the inputs and call TVM's converter."""

import numpy as np
from tvm import relax
from tvm.relax import op

from ....ir.queries import dtype_of, shape_of
from ...common.slicing import concatenate, window
from ..sizes import constant
from .registry import OnnxNode, converts, in_float32, in_range

converts("AffineGrid")(in_float32)


@converts("GridSample")
def _grid_sample(node: OnnxNode) -> relax.Expr:
    x, grid = node.inputs
    shape = [shape_of(x)[0], *shape_of(grid)[1:-1], x.ty.ndim - 2]
    return in_float32(node, [x, node.fitted(grid, shape, "the grid")])


@converts("RoiAlign")
def _roi_align(node: OnnxNode) -> relax.Expr:
    """TVM's converter subtracts the half pixel before `spatial_scale` is applied, not after."""
    builder, attrs, (x, boxes, images) = node.builder, node.attrs, node.inputs
    count = shape_of(boxes)[0]
    boxes = builder.upcast(node.fitted(boxes, [count, 4], "rois"))
    images = in_range(builder, node.fitted(images, [count], "batch_indices"), 0, shape_of(x)[0])
    images = builder.reshape(builder.cast(images, dtype_of(boxes)), [count, 1])
    default = b"half_pixel" if node.opset >= 16 else b"output_half_pixel"
    is_aligned = attrs.get("coordinate_transformation_mode", default) == b"half_pixel"
    scale, shift = (
        builder.tensor(x, dtype_of(boxes)) for x in (attrs.get("spatial_scale", 1), is_aligned / 2)
    )
    result = op.vision.roi_align(
        builder.upcast(x),
        builder.emit(op.concat([images, boxes * scale - shift], 1)),
        pooled_size=(attrs.get("output_height", 1), attrs.get("output_width", 1)),
        spatial_scale=1.0,
        sample_ratio=attrs.get("sampling_ratio", 0),
        aligned=is_aligned,
    )
    return node.result(result)


@converts("MaxRoiPool")
def _roi_pool(node: OnnxNode) -> relax.Expr:
    builder, (x, boxes) = node.builder, node.inputs
    shape = [shape_of(boxes)[0], 5]
    boxes = node.fitted(boxes, shape, "rois")
    images = builder.cast(window(builder, boxes, 1, 0, 1, 1), "int64")
    images = builder.cast(in_range(builder, images, 0, shape_of(x)[0]), dtype_of(boxes))
    corners = window(builder, boxes, 1, 1, 4, 1)
    return in_float32(node, [x, concatenate(builder, [images, corners], 1, shape)])


@converts("NonMaxSuppression")
def _suppress(node: OnnxNode) -> relax.Expr:
    boxes, scores, limit, iou, cutoff = node.inputs[:5]
    batch, count, _ = shape_of(boxes)
    scores = node.fitted(scores, [batch, shape_of(scores)[1], count], "scores")
    # TVM suppresses a box whose IoU equals the threshold, and ONNX keeps it.
    iou = np.float32(0) if iou is None else constant(iou)
    strict = relax.const(np.nextafter(np.asarray(iou), np.float32(2)), "float32")
    if (threshold := constant(cutoff)) is None or threshold.item() < 0:
        # TVM takes a score that is not positive for a suppressed box, so it gets ranks from 1 up.
        builder, zero = node.builder, relax.const(0, "float32")
        order = builder.cast(builder.emit(op.argsort(op.argsort(scores, -1, True))), "float32")
        ranks = builder.tensor(count, "float32") - order
        scores = builder.emit(ranks if cutoff is None else op.where(scores > cutoff, ranks, zero))
        cutoff = zero
    return node.by_tvm([boxes, scores, limit, strict, cutoff])
