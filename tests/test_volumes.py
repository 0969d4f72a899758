"""Finding, pairing and imitating a user's volumes."""

import shutil

import nibabel as nib
import numpy as np
import pytest

from repro.errors import InputError
from repro.inputs import lookalike
from repro.inputs.store import generated
from repro.inputs.synthetic_volumes import LITS_VOLUMES, ct_pair, lits_depths
from repro.inputs.volumes import find_volumes


def lay_out(root, *names, shape=(6, 6, 4)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        suffix = ".nii.gz" if name.lower().endswith(".gz") else ".nii"
        shutil.copy(ct_pair(shape, suffix=suffix)["image"], root / name)


@pytest.mark.parametrize(
    ("image", "label", "images", "labels"),
    [
        ("imagesTr/liver_{}.nii.gz", "labelsTr/liver_{}.nii.gz", "imagesTr", "labelsTr"),
        ("i/c_00{}_0000.nii.gz", "l/c_00{}.nii.gz", "i", "l"),
        ("volume-{}.nii", "segmentation-{}.nii", "volume-*", "segmentation-*"),
        ("p{}/imaging.nii", "p{}/organs.nii", "*/imaging.nii", "*/organs.nii"),
        ("Zo\xeb [a]/S {}.NII.GZ", "l/s_{}_seg.nii", "Zo\xeb [a]", "l"),
    ],
)
def test_naming_schemes_pair_up(tmp_path, image, label, images, labels):
    wanted = [(image.format(n), label.format(n)) for n in (2, 10)]
    lay_out(tmp_path, *(name for pair in wanted for name in pair))
    for stray in ("._liver_2.nii.gz", "notes.txt"):
        (tmp_path / wanted[0][0]).with_name(stray).write_text("stray")
    (tmp_path / wanted[0][0]).with_name("scout.dcm").write_bytes(bytes(128) + b"DICM")
    items = find_volumes(str(tmp_path / images), str(tmp_path / labels))
    assert items == [{"image": tmp_path / i, "label": tmp_path / s} for i, s in wanted]


@pytest.mark.parametrize(
    ("labels", "shape", "message"),
    [
        (["l/1.nii"], (6, 6, 4), "2 images but 1 labels"),
        (["l/1.nii", "l/3.nii"], (6, 6, 4), "don't pair up.*2.nii"),
        (["l/1.nii", "l/2.nii"], (6, 6, 5), r"has shape \(6, 6, 4\).*has \(6, 6, 5\)"),
    ],
)
def test_mismatches_are_refused(tmp_path, labels, shape, message):
    lay_out(tmp_path, "i/1.nii", "i/2.nii")
    lay_out(tmp_path, *labels, shape=shape)
    with pytest.raises(InputError, match=message):
        find_volumes(str(tmp_path / "i"), str(tmp_path / "l"))


def test_a_data_sets_top_folder_points_to_its_folders(tmp_path):
    lay_out(tmp_path, "imagesTr/liver_1.nii.gz", "labelsTr/liver_1.nii.gz")
    (tmp_path / "dataset.json").write_text("{}")
    with pytest.raises(InputError, match="such as imagesTr, labelsTr"):
        find_volumes(str(tmp_path))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize(("kept", "message"), [(0.8, "cut short"), (0.001, "not a readable")])
def test_a_truncated_file_is_refused(tmp_path, name, kept, message):
    lay_out(tmp_path, name, shape=(32, 32, 32))
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(InputError, match=message):
        find_volumes(str(tmp_path / name))


def test_every_real_volume_has_a_lookalike(samples):
    for folder in (samples / "volumes").iterdir():
        description = lookalike.describe(find_volumes(str(folder)))
        assert lookalike.describe(lookalike.make_like(description)) == description


def test_synthetic_ct_has_lits_types_and_depths():
    image, label = (np.asanyarray(nib.load(p).dataobj) for p in ct_pair((48, 48, 32)).values())
    assert (image.dtype, label.dtype, set(np.unique(label))) == (np.int16, np.uint8, {0, 1, 2})
    assert image[label == 1].mean() == pytest.approx(110, abs=3)
    assert sum(lits_depths(LITS_VOLUMES)) == pytest.approx(58_638, rel=0.01)


def test_an_interrupted_write_leaves_nothing_and_a_whole_one_is_reused():
    def interrupted(path):
        path.write_text("ha")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generated("once.txt", interrupted)
    assert generated("once.txt", lambda path: path.write_text("whole")).read_text() == "whole"
    assert generated("once.txt", interrupted).read_text() == "whole"
