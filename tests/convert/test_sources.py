import pytest

import zoo
from tests.support import RWKV, load
from zoo.convert.summary import summarize

V4, V7 = ((RWKV / f"{name}-random.pth").read_bytes() for name in ("v4", "v7"))


def is_v7(model):
    return model.fingerprint == load("v7-random").fingerprint


@pytest.fixture
def offline(monkeypatch):
    return lambda: monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_local_paths(tmp_path, monkeypatch):
    (tmp_path / "é x").mkdir()
    (tmp_path / "é x/a.pth").write_bytes(V7)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert is_v7(zoo.load("~/é x"))
    (tmp_path / "é x/b.pth").write_bytes(V4)
    with pytest.raises(zoo.ZooError, match=r"2 checkpoints(.|\n)*a.pth(.|\n)*b.pth"):
        zoo.load(tmp_path / "é x")
    with pytest.raises(zoo.ZooError, match="no checkpoint"):
        zoo.load(tmp_path)
    for missing in ("gone.pth", "models/gone.pth", "./a/b", tmp_path / "gone"):
        with pytest.raises(zoo.ZooError, match="does not exist"):
            zoo.load(missing)


def test_a_url_is_resumed_and_then_cached(server, offline):
    server.files["/98% é.pth"], server.break_after = V7, 1_000_000
    url = f"{server.url}/98%25 é.pth?download=1"
    with pytest.raises(zoo.ZooError, match="resume"):
        zoo.load(url)
    assert is_v7(zoo.load(url)) and is_v7(zoo.load(url))
    assert server.sent == len(V7) + 1
    offline()
    assert is_v7(zoo.load(url))
    with pytest.raises(zoo.ZooError, match="offline"):
        zoo.load(f"{server.url}/other.pth")


@pytest.mark.parametrize("change", ["content", "shorter", "no ranges"])
def test_a_download_that_cannot_resume_starts_again(server, change):
    first = {"content": V7[::-1], "shorter": V7 * 2, "no ranges": V7}[change]
    server.files["/m.pth"], server.break_after = first, len(first) - 5
    with pytest.raises(zoo.ZooError):
        zoo.load(f"{server.url}/m.pth")
    server.files["/m.pth"], server.ranges = V7, change != "no ranges"
    assert is_v7(zoo.load(f"{server.url}/m.pth"))


def test_bad_urls_leave_nothing_in_the_cache(server):
    with pytest.raises(zoo.ZooError, match="HTTP 404"):
        zoo.load(f"{server.url}/m.pth")
    server.files["/m.pth"] = b"<html>Sign in</html>"
    with pytest.raises(zoo.ZooError, match="HTML page"):
        zoo.load(f"{server.url}/m.pth")
    server.files["/m.pth"] = V7
    assert is_v7(zoo.load(f"{server.url}/m.pth"))
    server.shutdown()
    server.server_close()
    with pytest.raises(zoo.ZooError, match="Check the network"):
        zoo.load(f"{server.url}/other.pth")


def test_hub_files_revisions_and_listing(hub):
    hub.repos["o/r", "main"] = {"a.pth": V4, "new/b.pth": V7, "README.md": b""}
    hub.repos["o/r", "v2"] = {"a.pth": V7}
    with pytest.raises(zoo.ZooError, match="o/r/a.pth\n  o/r/new/b.pth"):
        zoo.load("o/r")
    assert not is_v7(zoo.load("o/r/a.pth"))
    assert is_v7(zoo.load("o/r/new/b.pth")) and is_v7(zoo.load("o/r/new"))
    assert is_v7(zoo.load("o/r", revision="v2")) and is_v7(zoo.load(f"{hub.url}/o/r/blob/v2/a.pth"))
    for missing in ("o/gone", "o/r/gone.pth"):
        with pytest.raises(zoo.ZooError, match=f"{missing} was not found .*404"):
            zoo.load(missing)


def test_a_hub_folder_fetches_only_what_it_needs_and_then_works_offline(hub, offline):
    files = {path.name: path.read_bytes() for path in (RWKV / "transformers").iterdir()}
    hub.repos["o/r", "main"] = files | {"pytorch_model.bin": V7, "modeling.py": b"raise SystemExit"}
    fingerprint = zoo.load("o/r").fingerprint
    assert hub.sent < len(V7) / 2
    offline()
    assert zoo.load("o/r").fingerprint == fingerprint
    for missing in ("o/other", "o/r/other.pth"):
        with pytest.raises(zoo.ZooError, match="offline"):
            zoo.load(missing)


def test_a_hub_download_resumes_and_the_token_goes_only_to_the_hub(hub, server, monkeypatch):
    hub.repos["o/r", "main"], hub.token, hub.cdn, server.break_after = {"a.pth": V7}, "right", server, 900_000
    for token, status in (("", 401), ("wrong", 403)):
        monkeypatch.setenv("HF_TOKEN", token)
        for source in ("o/r", "o/r/a.pth"):
            with pytest.raises(zoo.ZooError, match=f"{status}.*hf auth login"):
                zoo.load(source)
    monkeypatch.setenv("HF_TOKEN", "right")
    with pytest.raises(zoo.ZooError, match="resume"):
        zoo.load("o/r/a.pth")
    assert is_v7(zoo.load("o/r/a.pth"))
    assert server.sent == len(V7) + 1
    assert not any(server.authorizations)


def test_a_summary_downloads_only_headers(hub):
    hub.repos["o/r", "main"] = {"a.pth": V7}
    assert summarize("o/r/a.pth") == summarize(RWKV / "v7-random.pth")
    assert hub.sent < len(V7) / 3


def test_a_bad_download_is_not_kept(server):
    server.files["/m.pth"] = b"Service unavailable"
    with pytest.raises(zoo.ZooError, match="not a checkpoint"):
        zoo.load(f"{server.url}/m.pth")
    server.files["/m.pth"] = V7
    assert is_v7(zoo.load(f"{server.url}/m.pth"))


def test_a_download_with_the_wrong_checksum_is_discarded(hub, server):
    class Damaging(dict):
        def get(self, path):
            return self[path][:-999] + b"?" + self[path][-998:]

    hub.repos["o/r", "main"], hub.cdn = {"a.pth": (RWKV / "v7-random.pth").read_bytes()}, server
    server.files = Damaging()
    with pytest.raises(zoo.ZooError, match="wrong checksum"):
        zoo.load("o/r/a.pth")
    server.files = {}
    assert zoo.load("o/r/a.pth").config.version == "7"


def test_a_sharded_model_that_cannot_fit_is_refused_before_it_is_downloaded(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.convert.containers.shards.SHARD_BYTES", 2_000_000)
    zoo.load("demo").save(tmp_path / "m")
    hub.repos["o/r", "main"] = {file.name: file.read_bytes() for file in (tmp_path / "m").iterdir()}
    with pytest.raises(zoo.ZooError, match="is missing"):
        zoo.load("o/r", max_device_memory="1MB")
    assert hub.sent < 1_000_000
    assert zoo.load("o/r").config == zoo.load("demo").config
