"""Rotary position embeddings, spelt in other ops."""

from clmlc.errors import ModelError
from clmlc.graph import Node, constant
from clmlc.ops.movement import broadcast_to, concatenate, flip, reshape, split, unsqueeze


def rotate(x: Node, cos: Node, sin: Node, interleaved: bool = False) -> Node:
    """Turns one pair of features for each angle on the last axis, and keeps the other features.

    A pair are neighbours if `interleaved`, and else one from each half of those that turn.
    """
    angles = cos.shape[-1]
    if cos.shape != sin.shape or 2 * angles > x.shape[-1]:
        raise ModelError(
            f"Cosines of shape {cos.shape} and sines of shape {sin.shape} cannot turn "
            f"{x.shape[-1]} features."
        )
    pairs, axis = ((angles, 2), -1) if interleaved else ((2, angles), -2)

    def as_features(paired: Node) -> Node:
        leading = paired.shape[:-2]
        return reshape(broadcast_to(paired, (*leading, *pairs)), (*leading, 2 * angles))

    turning, kept = split(x, [2 * angles, x.shape[-1] - 2 * angles], -1)
    partners = as_features(flip(reshape(turning, (*x.shape[:-1], *pairs)), [axis]))
    signs = constant([-1, 1] if interleaved else [[-1], [1]], sin.dtype)
    cos, sin = as_features(unsqueeze(cos, [axis])), as_features(unsqueeze(sin, [axis]) * signs)
    return concatenate([turning * cos + partners * sin, kept], -1)
