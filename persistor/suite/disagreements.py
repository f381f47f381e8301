"""The cases in which NumPy or SciPy gives another result than TensorFlow, and why."""

_SHAPES = "NumPy raises an error, where incompatible_shape_error=false asks for one boolean."

DISAGREEMENTS = {
    "BatchMatMulV3/int8_widens_to_int32": "NumPy wraps in int8, where Tout asks for int32.",
    "Cast/float32_truncate_to_bfloat16": "NumPy always rounds; Truncate=true drops the low bits.",
    "Equal/float32_incompatible_shapes": _SHAPES,
    "GatherNd/float32_ignores_bad_index": "NumPy raises an error, where IGNORE asks for zeros.",
    "NotEqual/float32_incompatible_shapes": _SHAPES,
}
