import pytest

from dar.demo.folder import demo_folder
from dar.errors import InputError


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def earlier(tmp_path):
    folder = tmp_path / "new" / "demo"
    with demo_folder(folder):
        (folder / "data").mkdir()
        (folder / "data" / "case.yaml").write_text("from the demo")
    return folder


def test_an_earlier_demo_is_cleared_even_after_a_file_manager_showed_it(earlier):
    (earlier / ".DS_Store").write_text("icons")
    with demo_folder(earlier):
        assert not (earlier / "data" / "case.yaml").exists()


@pytest.mark.parametrize("name", ["data/case.yaml", "data/mine.yaml", ".env"])
def test_a_changed_or_added_file_stops_the_demo_and_everything_stays(earlier, name):
    (earlier / name).write_text("mine")
    before = contents(earlier)
    with pytest.raises(InputError, match=f"holds {name}.*--out"), demo_folder(earlier):
        pass
    assert contents(earlier) == before


def test_a_users_project_is_refused(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "global.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"global\.yaml"), demo_folder(tmp_path):
        pass
    assert contents(tmp_path) == {tmp_path / "configs" / "global.yaml": b"mine"}


def test_a_link_to_another_folder_is_not_written_through(earlier, tmp_path):
    (tmp_path / "mine").mkdir()
    (earlier / "outputs").symlink_to(tmp_path / "mine")
    with pytest.raises(InputError, match="holds outputs"), demo_folder(earlier):
        pass


def test_a_file_is_refused(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="it is a file"), demo_folder(tmp_path / "report.html"):
        pass


def test_an_interrupted_demo_can_start_over(tmp_path):
    with pytest.raises(KeyboardInterrupt), demo_folder(tmp_path):
        (tmp_path / "half.png").write_text("from the demo")
        raise KeyboardInterrupt
    with demo_folder(tmp_path):
        assert not (tmp_path / "half.png").exists()
