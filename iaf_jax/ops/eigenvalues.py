"""Eigenvalues of neighbourhoods, which tell lines from planes from blobs."""

from jaxtyping import Float

from iaf_jax.ops.arrays import AnyArray, namespace
from iaf_jax.ops.checks import check
from iaf_jax.ops.indices import Indices
from iaf_jax.ops.knn import offsets_by_axis


def neighborhood_eigenvalues(points: Float[AnyArray, "n 3"], neighbors: Indices) -> Float[AnyArray, "n 3"]:
    """Eigenvalues of Σ (p_j - p_i)(p_j - p_i)ᵀ, descending and not negative. Zero for padding rows.

    As in IAF-Net, the sum is centred on the point itself and is not divided by the count.
    """
    check(points=(points, "float n 3"), index=(neighbors.index, "int n k"), valid=(neighbors.valid, "bool n k"))
    xp = namespace(points)
    offsets = offsets_by_axis(points, points, neighbors)
    sums = {(a, b): xp.einsum("nk->n", offsets[a] * offsets[b]) for a in range(3) for b in range(a, 3)}
    matrix = xp.stack([sums[min(a, b), max(a, b)] for a in range(3) for b in range(3)], axis=1)
    return xp.maximum(symmetric_eigenvalues(matrix.reshape(-1, 3, 3)), 0)


def symmetric_eigenvalues(matrix: Float[AnyArray, "*batch 3 3"]) -> Float[AnyArray, "*batch 3"]:
    """Eigenvalues in closed form, descending, each to a few rounding errors of the largest. No gradient.

    The usual arccos formula loses half its digits where two eigenvalues meet, which is on every flat wall and
    straight edge. This takes the angle from a sine and a cosine that are both free of cancellation.
    """
    check(matrix=(matrix, " ".join(["float", *map(str, matrix.shape[:-2]), "3 3"])))
    xp = namespace(matrix)
    entries = [matrix[..., a, b] for a, b in ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))]

    def inner(left: list[AnyArray], right: list[AnyArray]) -> AnyArray:
        return sum(weight * a * b for weight, a, b in zip((1, 1, 1, 2, 2, 2), left, right, strict=True))

    def traceless(six: list[AnyArray]) -> list[AnyArray]:
        a, b, c = six[:3]
        return [((a - b) + (a - c)) / 3, ((b - a) + (b - c)) / 3, ((c - a) + (c - b)) / 3, *six[3:]]

    mean, spread = sum(entries[:3]) / 3, traceless(entries)
    largest = xp.abs(xp.stack(spread)).max(axis=0)  # Dividing by it keeps the squares in range.
    spread = [entry / xp.where(largest > 0, largest, 1) for entry in spread]
    radius = xp.sqrt(inner(spread, spread) / 6)
    # Scaled like this, the eigenvalues are 2 cos(angle + multiples of 120°).
    xx, yy, zz, xy, xz, yz = unit = [entry / xp.where(radius > 0, radius, 1) for entry in spread]
    diagonal = [xx * xx + xy * xy + xz * xz, xy * xy + yy * yy + yz * yz, xz * xz + yz * yz + zz * zz]
    square = traceless([*diagonal, xy * (xx + yy) + xz * yz, xz * (xx + zz) + xy * yz, yz * (yy + zz) + xy * xz])
    cosine = inner(square, unit) / 6
    across = [a - cosine * b for a, b in zip(square, unit, strict=True)]
    angle = xp.arctan2(xp.sqrt(inner(across, across) / 6), cosine) / 3
    scale = 2 * radius * largest
    first, second, third = (mean + scale * xp.cos(angle - turn * 2 * xp.pi / 3) for turn in range(3))
    second = xp.minimum(first, second)
    return xp.stack([first, second, xp.minimum(second, third)], axis=-1)
