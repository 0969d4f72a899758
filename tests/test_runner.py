"""`repro run` on small notebooks: parameters, failures, and what may be posted."""

import errno
import json
import multiprocessing
import shutil
import signal
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.cli import main
from repro.errors import InputError
from repro.inputs.synthetic_volumes import ct_pair
from repro.measure.pipeline import Pipeline, note
from repro.measure.trials import Bench
from repro.records import load_result
from repro.report import folder as run_folder
from repro.report.privacy import Scrubber
from repro.runner import parameters
from repro.runner.cases import read_notebook
from repro.runner.run import run_notebook
from tests.notebooks import FINISH, MEASURE, PARAMETERS, repro, start_repro, write_notebook
from tests.test_instrument import assert_gone

DECLARED = parameters.declared(PARAMETERS)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def only_run(tmp_path):
    [folder] = (tmp_path / "results").iterdir()
    return folder


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("flag", "false", False),
        ("flag", "No", False),
        ("counts", "0,2,4", [0, 2, 4]),
        ("counts", "[0, 2]", [0, 2]),
        ("counts", 3, [3]),
        ("counts", (1, 2), [1, 2]),
        ("repeats", "None", None),
        ("images", 2024, "2024"),
    ],
)
def test_parameters_as_people_type_them(name, typed, meant):
    assert parameters.check(DECLARED, {name: typed}) == {name: meant}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_saved_on_windows(tmp_path, encoding):
    (tmp_path / "p.yaml").write_bytes("images: C:\\Jos\xe9\r\ncounts: [1, 2]\r\n".encode(encoding))
    values = parameters.from_yaml(tmp_path / "p.yaml")
    assert values == {"images": "C:\\Jos\xe9", "counts": [1, 2]}


@given(
    st.sampled_from(["0123", "2024-01-02", "1.10", "1_2", "no", "12:30"]) | st.integers().map(str)
)
def test_a_folders_name_in_yaml_stays_as_typed(tmp_path_factory, name):
    file = tmp_path_factory.getbasetemp() / "p.yaml"
    file.write_text(f"images: {name}\nlabels:\nflag: off\nrepeats: 010\ncounts: 0,2,4")
    assert parameters.check(DECLARED, parameters.from_yaml(file)) == {
        "images": name,
        "labels": "",
        "flag": False,
        "repeats": 10,
        "counts": [0, 2, 4],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("images: Jos\xe9 M".encode("cp1252"), "not text in UTF-8"),
        (b"repeats: 1\nrepeats: 2", "repeats is set twice"),
        (b'images: "C:\\Users"', "not valid YAML.*"),
        (b"repeats=1", "one `name: value` a line"),
    ],
)
def test_yaml_that_could_be_misread_is_refused(tmp_path, content, message):
    (tmp_path / "p.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        parameters.from_yaml(tmp_path / "p.yaml")


@pytest.mark.parametrize("line", ["x: str | None = None", "x: list[str] = []", "x = None"])
def test_free_text_is_private_in_a_parameter_of_any_type(line):
    declared = parameters.declared(line)
    values = parameters.check(declared, {"x": "Zwyx/Quuxley"})
    assert parameters.public(declared, values) == {"x": "$X"}
    scrub = Scrubber()
    scrub.hide(values.values())
    assert scrub("slow: Quuxley") == "slow: <name>"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-p", "imgaes", "x"], "no parameter 'imgaes'. Did you mean images?"),
        (["-p", "repeats", "many"], "repeats is 'many', but takes int"),
        (["-p", "size", "huge"], "size is 'huge'"),
        (["-p", "images", "nowhere.nii"], "nowhere.nii does not exist"),
        (["-p", "labels", "case.ipynb"], "labels were given without images"),
        (["-f", "none.yaml"], "can't read none.yaml"),
        (["-p", "repeats", "0"], "must be at least 1"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_run(tmp_path, capsys, words, message):
    write_notebook(tmp_path / "case.ipynb", MEASURE, FINISH)
    assert main(["run", "case.ipynb", *words]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("results/*"))


def test_a_complete_run_can_be_drawn_again_without_torch(tmp_path):
    figure = 'case.figure("bars", "T", charts.epoch_split(runs.variants))'
    check = "assert flag is False and counts == [0, 2]"
    write_notebook(tmp_path / "case {x}.ipynb", check, MEASURE, figure, FINISH)
    code, output = repro("run", "case {x}.ipynb", "-p", "flag", "false", "-p", "counts", "0,2")
    folder = only_run(tmp_path)
    assert code == 0 and f"Paste {folder}/report.md, and drag in {folder}/bars.png" in output
    assert load_result(folder).rerun.endswith("--size smoke -p flag False -p counts 0,2")
    copy = tmp_path / "copy"
    copy.mkdir()
    shutil.copy(folder / "result.json", copy)
    script = "from repro.cli import main; main(['report', 'copy']); import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "torch" not in modules
    for name in ("report.md", "report.html", "bars.png", "main.csv", "epochs.csv"):
        assert (copy / name).read_bytes() == (folder / name).read_bytes()


def test_trials_start_workers_as_the_notebook_does_unless_they_say_otherwise():
    def method():
        note(method=multiprocessing.get_start_method())
        return []

    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        with Bench() as bench:
            trials = [bench.measure(Pipeline(method, start_method=own)) for own in (None, "spawn")]
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert [trial.notes["method"] for trial in trials] == ["forkserver", "spawn"]


def test_help_imports_nothing_heavy():
    script = "import sys, repro.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pydantic", "torch", "rich"} & set(modules)


def test_plain_papermill_works_and_a_misspelt_name_is_refused(tmp_path):
    write_notebook(tmp_path / "case.ipynb", "assert flag is False", MEASURE, FINISH)
    papermill = [sys.executable, "-m", "papermill", "case.ipynb", "out.ipynb", "-p"]
    assert subprocess.run([*papermill, "flag", "false"], capture_output=True).returncode == 0
    assert load_result(only_run(tmp_path)).status == "complete"
    refused = subprocess.run([*papermill, "flga", "false"], capture_output=True, text=True)
    assert refused.returncode and "Did you mean flag?" in refused.stderr


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "DeadKernelError"),
        ("raise SystemExit(0)", "ended early"),
    ],
)
def test_a_notebook_that_stops_is_failed_and_keeps_its_measurements(tmp_path, cell, kind):
    write_notebook(tmp_path / "case.ipynb", MEASURE, cell, FINISH)
    assert repro("run", "case.ipynb")[0] == 1
    result = load_result(only_run(tmp_path))
    assert (result.status, result.failure.kind) == ("failed", kind)
    assert result.trials[0].loader.epochs[0].batches == 2
    assert "This run is not complete" in (only_run(tmp_path) / "report.md").read_text()


STUCK = """
def stuck():
    yield 1
    time.sleep(0.5)
    with open("pids.partial", "w") as file:
        print(kernel, os.getppid(), os.getpid(), file=file)
    os.rename("pids.partial", "pids")
    time.sleep(300)
kernel = os.getpid()
case.compare("Stuck", {"stuck": stuck})
"""


@pytest.mark.parametrize(
    ("victim", "sent", "code", "status"),
    [
        ("runner", signal.SIGINT, 130, "interrupted"),
        ("runner", signal.SIGKILL, -signal.SIGKILL, "interrupted"),
        ("kernel", signal.SIGKILL, 1, "failed"),
    ],
)
def test_a_signal_while_measuring_leaves_nothing_running(tmp_path, victim, sent, code, status):
    write_notebook(tmp_path / "case.ipynb", MEASURE, STUCK, FINISH)
    runner = start_repro("run", "case.ipynb")
    while not (tmp_path / "pids").exists():
        assert runner.poll() is None, runner.stdout.read()
        time.sleep(0.1)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    subprocess.run(["kill", f"-{int(sent)}", str(runner.pid if victim == "runner" else pids[0])])
    assert runner.wait() == code
    assert_gone(pids)
    result = load_result(only_run(tmp_path))
    assert result.status == status and result.trials[0].outcome == "finished"
    if sent == signal.SIGINT:
        assert result.trials[1].outcome == "interrupted" and result.trials[1].memory


def test_a_full_disk_never_leaves_a_run_that_looks_complete(tmp_path, monkeypatch):
    notebook = read_notebook(write_notebook(tmp_path / "case.ipynb", MEASURE, FINISH))
    write = run_folder.write_whole

    def fills_at_the_end(path, content):
        if path.name == "result.json" and '"status":"complete"' in content:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(run_folder, "write_whole", fills_at_the_end)
    with pytest.raises(OSError, match="No space"):
        run_notebook(notebook, {}, tmp_path / "results")
    result = load_result(only_run(tmp_path))
    assert result.status != "complete" and result.trials
    assert not list(only_run(tmp_path).glob("report.*"))


def test_no_file_of_a_run_holds_a_patients_name_or_pixels(tmp_path):
    data = tmp_path / "Ren\xe9e Zwyx 1961"
    data.mkdir()
    shutil.copy(ct_pair((8, 8, 8))["image"], data / "QUUXLEY_scan.NII.GZ")
    cells = [
        "import nibabel, numpy; path = case.volumes(list)[0]['image']; print(path)",
        "case.look({'mine': numpy.eye(4)})",
        "case.show(table('Files', [{'a': path, 'b': path.name, 'c': path.parent.name}]))",
        "case.claim('c', 'reproduced', f'{path.name.split(\"_\")[0]} is slow')",
        "def fail():\n    raise KeyError('Plugh' + 'ovsky')\n"
        "case.compare('Main', {'good': list, 'bad': fail})",
        "fail()",
    ]
    write_notebook(tmp_path / "case.ipynb", *cells, FINISH)
    code, output = repro("run", "case.ipynb", "-p", "images", data)
    assert code == 1 and "Plughovsky" in output
    folder = only_run(tmp_path)
    for file in folder.iterdir():
        content = file.read_text().lower()
        for private in ("zwyx", "quuxley", "plughovsky", "image/png", tmp_path.name.lower()):
            assert private not in content, (file.name, private)
    result = load_result(folder)
    assert '-p images "$IMAGES"' in result.rerun
    assert result.rerun_synthetic.endswith("-p like 8x8x8:int16:none:0.77x0.77x1:nii.gz:1")
    assert "$IMAGES" in json.dumps(json.loads((folder / "notebook.ipynb").read_text())["cells"][2])


def test_two_runs_in_one_second_get_their_own_folders(tmp_path):
    assert len({run_folder.new_folder(tmp_path, "case") for _ in range(3)}) == 3
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--out"):
        run_folder.new_folder(tmp_path / "file" / "runs", "case")


def test_only_an_inconclusive_claims_variants_get_further_rounds(tmp_path):
    cell = """\
def needs(rounds):
    return lambda *runs: "reproduced" if len(runs[0].trials) >= rounds else "inconclusive"

variants = dict.fromkeys(["clear", "soon", "its pair", "never", "unasked"], lambda: [1])
questions = [(needs(3), "clear"), (needs(6), "soon", "its pair"), (needs(99), "never")]
questions.append((needs(99), "broken", "unasked"))
case.compare("Main", variants | {"broken": lambda: 1 / 0}, settle=questions)
"""
    code, output = repro(
        "run", write_notebook(tmp_path / "n.ipynb", cell, FINISH), "-p", "repeats", 3
    )
    assert code == 0, output
    variants = load_result(only_run(tmp_path) / "result.json").comparisons[0].variants
    assert [len(variant.trials) for variant in variants] == [3, 6, 6, 9, 3, 1]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_notebook_edited_in_a_clone_is_not_rerun_by_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr("repro.runner.cases.shipped_notebooks", lambda: tmp_path)
    path = write_notebook(tmp_path / "n.ipynb", MEASURE)
    assert read_notebook(path).is_shipped
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.org commit -qm a"):
        subprocess.run(["git", *words.split()], check=True)
    assert read_notebook(path).is_shipped
    assert not read_notebook(write_notebook(path, MEASURE, FINISH)).is_shipped
