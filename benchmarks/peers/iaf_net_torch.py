"""IAF-Net written plainly in eager PyTorch, as a peer that can be timed on any machine.

Like the authors' code it searches by brute force and builds every edge tensor. Unlike it, it has no dead weights
and uses the symmetric eigenvalue solver, so it is if anything the faster of the two.
"""

import fpsample
import torch
from torch import Tensor, nn

WIDTHS, NEIGHBORS, CLASSES = (64, 128, 256, 512, 1024), ((32, 64), (16, 32), (16, 32), (16, 24), (8,)), 13


def take(x: Tensor, index: Tensor) -> Tensor:
    return x[torch.arange(len(x)).view(-1, *[1] * (index.dim() - 1)), index]


def nearest(queries: Tensor, points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    gaps = torch.baddbmm(points.square().sum(-1)[:, None], queries, points.mT, alpha=-2)
    gaps, index = gaps.topk(k, largest=False)
    return gaps + queries.square().sum(-1, keepdim=True), index


class Unit(nn.Module):
    def __init__(self, inputs: int, width: int, slope: float = 0.2, bias: bool = False) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, width, bias), nn.BatchNorm1d(width))
        if slope != 1:
            self.layers.append(nn.LeakyReLU(slope, inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.flatten(0, -2)).view(*x.shape[:-1], -1)


def head(width: int) -> nn.Module:
    return nn.Sequential(Unit(width, 32, 0, True), nn.Dropout(0.5), nn.Linear(32, CLASSES), nn.LogSoftmax(-1))


class Aggregation(nn.Module):
    def __init__(self, inputs: int, width: int, k: int) -> None:
        super().__init__()
        self.k, self.score = k, Unit(width, width)
        self.edges = nn.Sequential(Unit(inputs, width // 2), Unit(width // 2, width))

    def forward(self, xyz: Tensor, rgb: Tensor, x: Tensor | None, near: Tensor) -> Tensor:
        near = near[..., : self.k]
        offsets = take(xyz, near) - xyz[:, :, None]
        shapes = torch.linalg.eigvalsh(offsets.mT @ offsets)
        alike, parts = nearest(shapes, shapes, self.k)[1], [offsets, xyz[:, :, None].expand_as(offsets)]
        if x is None:
            parts += [take(shapes, alike) - shapes[:, :, None], take(shapes, alike), take(rgb, near)]
        else:
            x_near, x_alike = take(x, near), take(x, alike)
            parts += [
                take(rgb, near) - rgb[:, :, None],
                x_near - x[:, :, None],
                x_near,
                x_alike - x[:, :, None],
                x_alike,
            ]
        edges = self.edges(torch.cat(parts, -1))
        return (self.score(edges).softmax(2) * edges).sum(2)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.project = Unit(width, width, 1, True)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.project((self.query(x) @ self.key(context).mT).softmax(-1) @ self.value(context))


class Decoder(nn.Module):
    def __init__(self, coarse: int, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(Unit(coarse + width + 6, 2 * width, 0, True), Unit(2 * width, width, 0, True))
        self.mined, self.attention = Unit(width + CLASSES, width), Attention(width)
        self.out, self.head = Unit(width, width), head(width)

    def forward(self, skip: Tensor, near: Tensor, coarse_xyz: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        gaps, index = nearest(skip[..., :3].detach(), coarse_xyz, 3)
        weights = nn.functional.normalize(1 / gaps.clamp(min=1e-10), 1, -1)[..., None]
        y, z = self.mlp(torch.cat([skip, (take(y, index) * weights).sum(2)], -1)), (take(z, index) * weights).sum(2)
        hard = (take(y.detach(), near) - y.detach()[:, :, None]).square().sum((2, 3)).topk(y.shape[1] // 4)[1]
        y = self.out(y + self.attention(y, self.mined(take(torch.cat([y, z], -1), hard))))
        return y, self.head(y)


class IafNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        levels = zip([15] + [4 * width + 9 for width in WIDTHS[:-1]], WIDTHS, NEIGHBORS, strict=True)
        self.encoders = nn.ModuleList(nn.ModuleList(Aggregation(a, b, k) for k in sizes) for a, b, sizes in levels)
        self.summary, self.first_head = nn.Sequential(Unit(1030, 1024), Unit(1024, 512)), head(1024)
        self.decoders = nn.ModuleList(map(Decoder, (128, 256, 512, 1542), WIDTHS))
        self.local, self.non_local, self.head = Attention(64), Attention(64), head(64)

    def forward(self, xyz: Tensor, rgb: Tensor) -> list[Tensor]:
        x, levels = None, []
        for scales, sizes in zip(self.encoders, NEIGHBORS, strict=True):
            if x is not None:
                picks = [fpsample.bucket_fps_kdtree_sampling(cloud.cpu().numpy(), len(cloud) // 4) for cloud in xyz]
                kept = torch.stack([torch.tensor(rows.astype(int)) for rows in picks])
                xyz, rgb, x = take(xyz, kept), take(rgb, kept), take(x, kept)
            near = nearest(xyz, xyz, max(sizes))[1]
            x = sum(scale(xyz, rgb, x, near) for scale in scales)
            levels.append((xyz, torch.cat([xyz, rgb, x], -1), near[..., : sizes[0]]))
        outputs, top = [self.first_head(x)], levels[-1][1]
        y = torch.cat([self.summary(top).amax(1, keepdim=True).expand(-1, top.shape[1], -1), top], -1)
        for depth in reversed(range(4)):
            y, z = self.decoders[depth](*levels[depth][1:], levels[depth + 1][0], y, outputs[-1])
            outputs.append(z)
        u = y + 0.5 * y.softmax(-1) * y
        changes = take(u, levels[0][2]) - u[:, :, None]
        v = (u + self.local(changes, changes).max(2)[0]) / 2
        return [*outputs, self.head((v + self.non_local(v, v)) / 2)]
