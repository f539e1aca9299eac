"""Boxes, anchors, their losses and top-K."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, nms

from refcore import boxes
from refcore.heads import anchor_loss, anchors
from refcore.heads.proposals import select_top_k
from refcore.images import tiles

seeds = st.integers(0, 2**31)


def make_random_boxes(seed, count):
    values = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed))
    corner = values[:, :2] * 0.6
    return torch.cat([corner, corner + 0.05 + values[:, 2:] * 0.35], 1)


@given(seeds)
def test_iou_matches_torchvision(seed):
    first, second = make_random_boxes(seed, 5), make_random_boxes(seed + 1, 7)
    torch.testing.assert_close(boxes.pairwise_iou(first, second), box_iou(first, second))


@given(seeds)
def test_pooling_weights_cover_only_the_box(seed):
    input_boxes = make_random_boxes(seed, 5)
    weights = boxes.compute_pooling_weights(input_boxes, 14)
    overlaps = box_iou(input_boxes, boxes.make_grid(14, input_boxes)) > 0
    torch.testing.assert_close((weights * overlaps).sum(1), torch.ones(5), atol=1e-3, rtol=0)


@given(seeds)
def test_enclose_returns_minimal_bounding_box(seed):
    members, mask = make_random_boxes(seed, 6), torch.arange(6) % (seed % 6 + 1) == 0
    expected = torch.cat([members[mask, :2].amin(0), members[mask, 2:].amax(0)])
    assert torch.equal(boxes.enclose(members[None], mask[None])[0], expected)


@given(seeds, st.sampled_from([4, 8, 17]))
def test_box_coding_round_trips_for_every_trained_anchor(seed, grid):
    target = make_random_boxes(seed, 1)
    on_grid = anchors.place_on_grid(torch.tensor([[0.4, 0.35], [0.2, 0.3], [0.1, 0.1]]), grid)
    trained = boxes.pairwise_iou(target, on_grid.boxes)[0] > 0.7
    trained |= (boxes.get_centre(on_grid.boxes) - boxes.get_centre(target)).abs().amax(
        1
    ) <= 0.5 / grid
    decoded = anchors.decode(anchors.encode(target.expand_as(on_grid.boxes), on_grid), on_grid)
    assert trained.sum() >= 3
    torch.testing.assert_close(decoded[trained], target.expand_as(decoded)[trained])


def test_offsets_decode_as_in_yolo():
    on_grid = anchors.place_on_grid(torch.tensor([[0.1, 0.2]]), 4)
    offsets = torch.tensor([math.log(3), 0, math.log(2), 0]).expand(16, 4)  # σ(ln 3) = 0.75
    decoded = anchors.decode(anchors.squash_offsets(offsets), on_grid)[6]  # row 1, column 2
    centre_x, centre_y = (2 + 0.75) / 4, (1 + 0.5) / 4
    assert decoded.tolist() == pytest.approx(
        [centre_x - 0.1, centre_y - 0.1, centre_x + 0.1, centre_y + 0.1]
    )


def test_kmeans_groups_by_iou_and_not_by_distance():
    # 0.3 is nearer to 0.05 than to 0.6, but overlaps 0.6 far more.
    sizes = np.array([[0.05, 0.05]] * 50 + [[0.6, 0.6]] * 50 + [[0.3, 0.3]])
    large, small = anchors.fit_shapes(sizes, 2)
    assert small == (0.05, 0.05)
    assert large == pytest.approx((30.3 / 51, 30.3 / 51), abs=1e-4)


def test_soft_labels():
    iou = torch.tensor([[0.9, 0.7, 0.75, 0.1], [0.2, 0.6, 0.1, 0.0]])
    expected = torch.tensor([[0.9 / 1.65, 0, 0.75 / 1.65, 0], [0, 1, 0, 0]])
    torch.testing.assert_close(anchor_loss.make_soft_labels(iou, 0.7), expected)
    assert anchor_loss.make_soft_labels(iou, 1.0).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]]


def test_equations_3_and_4_skip_rows_without_a_label():
    labels = torch.tensor([[0.6, 0.4, 0.0], [0.0, 0.0, 0.0]])
    confidence = torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]])
    divergence = 0.6 * math.log(0.6 / 0.5) + 0.4 * math.log(0.4 / 0.25)
    assert anchor_loss.confidence_loss(confidence.log(), labels).item() == pytest.approx(divergence)
    errors = torch.tensor([[0.1, 0.2, 0, 0], [0, 0, 0.3, 0], [9, 9, 9, 9]]).expand(2, 3, 4)
    assert anchor_loss.coordinate_loss(
        errors, torch.zeros(2, 3, 4), labels
    ).item() == pytest.approx((0.05 + 0.09) / 2)


@given(seeds)
def test_top_k_matches_nms(seed):
    candidates = make_random_boxes(seed, 30)
    logits = torch.randn(30, generator=torch.Generator().manual_seed(seed)).log_softmax(0)
    nms_indices = nms(candidates, logits, 0.4)
    peaks = select_top_k(candidates[None], logits[None], 30, 0.4, 0.01, pool=False)
    torch.testing.assert_close(peaks.scores[peaks.valid], logits[nms_indices].exp())
    pooled = select_top_k(candidates[None], logits[None], 30, 0.4, 0.01)
    assert pooled.scores[pooled.valid].sum().item() == pytest.approx(1, abs=1e-5)
    assert (pooled.scores.diff() <= 0).all()


@pytest.mark.parametrize("threshold", [None, 0.6])
def test_top_k_drops_tiny_boxes(threshold):
    candidates = torch.tensor(
        [[[0.1, 0.1, 0.101, 0.9], [0.2, 0.2, 0.4, 0.4], [0.6, 0.6, 0.9, 0.9]]]
    )
    best = select_top_k(candidates, torch.tensor([[0.7, 0.1, 0.2]]).log(), 3, threshold, 0.01)
    assert best.valid.tolist() == [[True, True, False]]
    torch.testing.assert_close(best.boxes[0, :2], candidates[0, [2, 1]])


@given(
    st.integers(200, 6000),
    st.integers(200, 6000),
    st.lists(st.tuples(*[st.floats(0, 0.98)] * 2), max_size=12),
)
def test_the_covering_windows_contain_every_small_box(width, height, corners):
    small_boxes = np.reshape([(x, y, x + 0.01, y + 0.01) for x, y in corners], (-1, 4))
    windows = np.reshape(tiles.cover_boxes(tiles.get_windows(width, height), small_boxes), (-1, 4))
    assert len(windows) <= len(corners)
    for box in small_boxes:
        assert ((windows - box) * [1, 1, -1, -1] <= 1e-6).all(1).any()
