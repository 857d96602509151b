import argparse

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from kcli import references
from kcli.api import Provider, Wrong
from kcli.core.providers import LoadedProvider, load_providers
from kcli.correctness.trial import Trial
from kcli.plugins.video import dinov2, reblock, sparse
from kcli.plugins.video.case import Video, draw
from kcli.plugins.video.checks import check_layout
from kcli.plugins.video.reblock import stages
from kcli.references.video.reblock import features, layout_of
from tests.support import DEVICE

Q, K, V = torch.randn(3, 1, 140, 2, 64, generator=torch.Generator().manual_seed(0)).half()
SAVED = {"q": Q, "k": K, "v": V}


def each(change):
    return {name: change(tensor) for name, tensor in SAVED.items()}


def save(folder, name, content):
    path = folder / name
    if name.lower().endswith(".safetensors"):
        safetensors.torch.save_file(content, path)
    elif name.endswith(".npz"):
        np.savez(path, **content)
    else:
        torch.save(content, path)
    return str(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("layer 3.pt", SAVED),
        ("dump", (Q, K, V)),
        ("a.pth", {"Query": Q, "Key": K, "Value": V, "step": 3}),
        ("a.pt", each(lambda t: t.transpose(1, 2).contiguous())),
        ("a.pt", each(lambda t: torch.nn.Parameter(t[0]))),
        ("a.pt", each(lambda t: t[0].transpose(0, 1))),
        ("a.pt", SAVED | {"grid": torch.Size([2, 8, 8])}),
        ("a.SafeTensors", each(torch.clone) | {"grid": torch.tensor([[2, 8, 8]])}),
        ("a.npz", each(np.asarray) | {"grid": (2, 8, 8)}),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    case = sparse.Case(
        None if "grid" in list(map(str, content)) else (2, 8, 8), qkv=save(tmp_path, name, content)
    )
    assert (case.grid, case.shape, case.context, case.dtype) == ((2, 8, 8), Q.shape, 12, "fp16")
    given = draw(case, DEVICE, "qkv")
    for tensor_name, tensor in SAVED.items():
        assert torch.equal(given[tensor_name].cpu(), tensor)
        assert not given[tensor_name].requires_grad


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (SAVED, "", "give --grid TxHxW for its 140 tokens"),
        (SAVED, "--grid 3x8x8", "3x8x8 does not fit the 140 tokens"),
        (SAVED, "--grid 2x8x8 --heads 24", "--heads is 24, but"),
        (SAVED, "--grid 2x8x8 --beta 1", "--beta shape the scene"),
        (SAVED | {"grid": (2, 8, 8)}, "--grid 1x8x16", "--grid is 1x8x16, but"),
        (SAVED | {"grid": "2x8x8"}, "", "grid must be three whole numbers"),
        (SAVED | {"query": Q}, "", "more than one entry that could be q"),
        (SAVED | {"k": K[:, :, :1]}, "", "k has shape [1, 140, 1, 64], but q has"),
        (SAVED | {"v": V.int()}, "", "v is torch.int32"),
        (SAVED | {"settings": argparse.Namespace()}, "", "only tensors and plain values"),
        (SAVED | {"video_start": 1.5}, "", "video_start must be one whole number"),
        (SAVED | {"video_start": 13}, "--grid 2x8x8", "after the first 13"),
        (SAVED | {"video_start": 3}, "--grid 2x8x8 --video-start 0", "--video-start is 0, but"),
        (SAVED, "--dinov2-layer 1", "cannot go with --qkv"),
        (
            each(lambda t: t.flatten(2).repeat(1, 1, 2)),
            "--grid 2x8x8",
            "must hold [batch, tokens, heads, D ≤ 128]",
        ),
        ({"q": Q, "k": K}, "--grid 2x8x8", "has no v"),
        ({"xq": Q}, "", "no q among ['xq']"),
        (Q, "", "holds one Tensor"),
    ],
)
def test_a_bad_file_is_named(kcli, tmp_path, content, options, message):
    result = kcli(f"bench sparse {options} --qkv", save(tmp_path, "a.pt", content))
    assert result.code == 2
    assert message in " ".join(result.err.split())


def test_an_unreadable_file_is_named(kcli, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(safetensors.torch.save(each(torch.clone))[:-9])
    for name, message in [
        ("cut.safetensors", "not a whole"),
        ("absent.pt", "No such file"),
        ("", "directory"),
    ]:
        result = kcli("bench reblock --qkv", str(tmp_path / name))
        assert result.code == 2
        assert message in " ".join(result.err.split())


@pytest.mark.parametrize("command", ["verify sparse", "bench reblock", "sweep reblock"])
def test_commands_take_a_file(kcli, tmp_path, command, forked_workers):
    path = save(tmp_path, "a.pt", SAVED | {"grid": (2, 8, 8)})
    result = kcli(f"{command} --provider eager --format json --qkv", path)
    assert result.code == 0, result.err
    found = {(row["status"], row["params"]["dtype"], row["params"]["context"]) for row in result.records}
    assert found == {("ok", "fp16", 12)}


def test_one_misplaced_pair_deep_in_a_tree_is_found():
    given = draw(Video((5, 24, 40), 1, dtype="fp32", layout_reuse="q_from_k"), torch.device("cpu"), "qk")
    layout = references.reblock(**given)
    check_layout(given, vars(layout))
    blocks = layout.k_perm.view(75, 64)
    blocks[[40, 41], 7] = blocks[[41, 40], 7]
    perm = blocks.sort().values.view(1, 1, -1)
    with pytest.raises(Wrong, match="k_perm misplaces tokens in a node of"):
        check_layout(given, vars(layout_of(perm, perm)))


def test_the_equal_bits_check_can_fail(monkeypatch):
    stage = reblock.plugin.stages["shortcut"]
    trial = Trial(stage, Video((2, 8, 8), 1, dtype="fp16"), DEVICE, 0, backward=False)
    metric = stages.side_metric
    monkeypatch.setattr(stages, "side_metric", lambda q, k, *rest: metric(k, q, *rest))
    with pytest.raises(Wrong, match="different bits"):
        trial.check(load_providers(stage)[0])


@pytest.mark.parametrize(("stage", "m2_side"), [("identity", "none"), ("transform", "key")])
def test_the_unchecked_product_gives_the_features(stage, m2_side):
    given = stages.draw_queries_and_keys(Video((2, 8, 8), 2, context=3, dtype="fp32"), torch.device("cpu"))
    bmm = reblock.plugin.stages[stage].providers["bmm"]
    expected = features(given["q"], given["k"], given["grid"], "key", m2_side, "raw")
    torch.testing.assert_close(bmm.run(**bmm.prepare(**given)), expected, rtol=1e-3, atol=1e-3)


def test_attention_is_checked_given_the_providers_own_layout(monkeypatch):
    monkeypatch.setitem(sparse.case._WHOLE_CHECK_LOGITS, DEVICE.type, 0)
    trial = Trial(sparse.plugin, sparse.Case((5, 8, 8), 1, dtype="fp32"), DEVICE, 0, backward=False)

    def in_raster_order(q, k, v, scale=None, **_):
        ids = torch.arange(320, device=DEVICE).expand(1, 1, -1)
        layout = layout_of(ids, ids)
        out = references.sparse_attention(q, k, v, layout, scale=scale)
        return out, layout.q_perm, layout.k_perm, references.route_blocks(q, k, layout)

    verdict = trial.check(LoadedProvider("raster", Provider(in_raster_order), "kernel"))
    assert verdict.part == "256 queries of every head"
    assert 0.2 < verdict.figures["recall"] < 1
    with pytest.raises(Wrong, match="out has"):
        trial.check(
            LoadedProvider("wrong", Provider(lambda **given: in_raster_order(scale=0.1, **given)), "kernel")
        )


@pytest.mark.gpu
def test_dense_attention_and_flex_attention_pass_the_same_check(kcli):
    rows = kcli("bench sparse --grid 5x21x43 --heads 2 --context 77 --video-start 9 --format json").records
    assert [row["reason"] for row in rows if row["status"] != "ok"] == []
    dense, within_budget = (row["extra"]["figures"] for row in rows if row["provider"] == "cudnn")
    assert within_budget["density"] == 1
    assert dense == {"recall": pytest.approx(1), "error": pytest.approx(0, abs=0.01)}


def test_a_broken_budget_is_found_although_the_output_is_exact():
    stage, case = sparse.plugin.stages["budget"], sparse.Case((5, 8, 8), 1, dtype="fp32", pattern="noise")
    lax = Provider(lambda **given: stage.reference(**given | {"max_error": 0.5}))
    with pytest.raises(Wrong, match="1 of 1 heads exceed 2 times the budget"):
        Trial(stage, case, DEVICE, 0, backward=False).check(LoadedProvider("lax", lax, "kernel"))


@pytest.fixture
def tiny_dinov2(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=14
    )
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "model")
    monkeypatch.setattr(dinov2, "MODEL", str(tmp_path / "model"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "kcli"


def test_dinov2_is_recorded_once_into_a_file_that_needs_no_model(tiny_dinov2, monkeypatch):
    case = sparse.Case(dinov2_layer=1)
    assert (case.grid, case.video_start, case.context, case.shape) == ((1, 64, 64), 1, 0, (1, 4097, 2, 8))
    monkeypatch.setattr(dinov2, "MODEL", str(tiny_dinov2 / "absent"))
    (file,) = tiny_dinov2.iterdir()
    for again in sparse.Case(dinov2_layer=1), sparse.Case(qkv=str(file)):
        assert again.video_start == 1
        assert torch.equal(draw(again, DEVICE, "qkv")["v"], draw(case, DEVICE, "qkv")["v"])
    with pytest.raises(ValueError, match=r"layer0\.safetensors from a host that has them"):
        sparse.Case(dinov2_layer=0)


def test_photographs_as_people_save_them(tiny_dinov2, tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (30, 40), np.uint8)
    upright, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # a camera held on its side
    upright.convert("RGBA").save(tmp_path / "with alpha.png")
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    first, *others = (dinov2._pixels(path.read_bytes(), None) for path in tmp_path.glob("*.png"))
    assert [torch.equal(first, other) for other in others] == [True, True]
    (tmp_path / "cut.png").write_bytes((tmp_path / "deep.png").read_bytes()[:200])
    for name, message in ("cut.png", "not a whole picture"), ("absent.jpg", "No such file"):
        with pytest.raises(ValueError, match=message):
            sparse.Case(dinov2_layer=0, photo=str(tmp_path / name))
