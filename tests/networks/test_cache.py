import resource
import signal
import sqlite3
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from multiprocessing import get_context

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modal_bemps import clear_cache
from modal_bemps.networks import cache
from modal_bemps.networks.cache import FILE_NAME

TEXTS = [str(number) for number in range(100)]
DAY = 24 * 3600


def feature(text):
    return torch.full((1 + int(text) % 3, 5000), int(text), dtype=torch.float16)


def scan(folder, texts=TEXTS, kind="a"):
    """Read the texts in chunks, check each value, and return those that had to be computed."""
    computed = []

    def compute(unseen):
        computed.extend(unseen)
        return list(map(feature, unseen))

    for start in range(0, len(texts), 10):
        chunk = texts[start : start + 10]
        values = cache.cached(
            compute,
            chunk,
            str.encode,
            key=(kind,),
            cache_dir=folder,
            device=torch.device("cpu"),
        )
        assert all(map(torch.equal, values, map(feature, chunk)))
    return computed


def restart():
    clear_cache(False)


def size(folder):
    return sum(file.stat().st_size for file in folder.glob(f"{FILE_NAME}*"))


def wait(monkeypatch, seconds):
    later = time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: later)


@pytest.fixture(autouse=True)
def fresh_memory():
    restart()


def test_memory_then_disk_then_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert scan(tmp_path) == TEXTS
    assert scan(tmp_path, kind="b") == TEXTS
    restart()
    assert scan(tmp_path, TEXTS[::-1]) == []
    clear_cache(tmp_path)
    assert size(tmp_path) == 0
    assert (tmp_path / "notes.txt").exists()
    assert scan(tmp_path) == TEXTS


def test_no_folder_means_memory_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("MODAL_BEMPS_CACHE_DIR", str(tmp_path))
    assert (scan(False), scan(False), size(tmp_path)) == (TEXTS, [], 0)


def test_what_exceeds_the_memory_budget_is_read_from_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("MODAL_BEMPS_MEMORY_GB", "0.001")
    for kind in "ab":
        assert (scan(tmp_path, kind=kind), scan(tmp_path, kind=kind)) == (TEXTS, [])
        held = sum(v.nbytes for each in cache._CACHES.values() for v in each.memory.values())
        assert 0 < held <= 1_000_000


def test_a_pool_beyond_the_limit_keeps_a_stable_part(monkeypatch, tmp_path):
    monkeypatch.setenv("MODAL_BEMPS_MEMORY_GB", "0")
    monkeypatch.setenv("MODAL_BEMPS_CACHE_GB", "0.0012")
    scan(tmp_path)
    assert scan(tmp_path) == scan(tmp_path) == TEXTS[50:]
    assert size(tmp_path) <= 1_200_000


def test_a_limit_of_zero_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("MODAL_BEMPS_CACHE_GB", "0")
    assert (scan(tmp_path), list(tmp_path.iterdir())) == (TEXTS, [])


@pytest.mark.parametrize("kind", ["a", "b"])
def test_idle_features_make_room_and_those_in_use_stay(monkeypatch, tmp_path, kind):
    monkeypatch.setenv("MODAL_BEMPS_MEMORY_GB", "0")
    monkeypatch.setenv("MODAL_BEMPS_CACHE_GB", "0.0035")
    new_texts = [str(number) for number in range(100, 200)]
    scan(tmp_path)
    wait(monkeypatch, 2 * DAY)
    scan(tmp_path, TEXTS[:20])
    scan(tmp_path, new_texts, kind)
    assert scan(tmp_path, new_texts, kind) == scan(tmp_path, TEXTS[:20]) == []
    assert size(tmp_path) <= 3_500_000


def test_the_file_shrinks_to_a_lowered_limit(monkeypatch, tmp_path):
    scan(tmp_path)
    wait(monkeypatch, 2 * DAY)
    monkeypatch.setenv("MODAL_BEMPS_CACHE_GB", "0.001")
    scan(tmp_path, TEXTS[:10], "b")
    restart()
    assert scan(tmp_path, TEXTS[:10], "b") == []
    assert size(tmp_path) <= 1_000_000


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    page=st.integers(0, 20),
    # A page has its header at the start, and its first records at the end.
    offset=st.integers(-700, 120) | st.integers(0, 16383),
    damage=st.sampled_from(["flip", "cut", "delete"]),
)
def test_a_damaged_file_costs_only_time(monkeypatch, tmp_path, page, offset, damage):
    monkeypatch.setenv("MODAL_BEMPS_MEMORY_GB", "0")
    clear_cache(tmp_path)
    scan(tmp_path, TEXTS[:10])
    file = tmp_path / FILE_NAME
    content = bytearray(file.read_bytes())
    at = (page * 16384 + offset) % len(content)
    content[at] ^= 4
    file.write_bytes(content[:at] if damage == "cut" else content)
    if damage == "delete":
        file.unlink()
    scan(tmp_path, TEXTS[:10])
    scan(tmp_path, TEXTS[:10])  # Some damage shows only when the lost entries are written again.
    assert scan(tmp_path, TEXTS[:10]) == []


def test_a_damaged_value_costs_only_its_own_entry(tmp_path):
    scan(tmp_path)
    file = tmp_path / FILE_NAME
    sevens = feature("7").numpy().tobytes()[:100]
    file.write_bytes(file.read_bytes().replace(sevens, bytes(100), 1))
    restart()
    assert scan(tmp_path) == ["7"]
    restart()
    assert scan(tmp_path) == []


def test_a_read_only_cache_is_still_read(monkeypatch, tmp_path, caplog):
    scan(tmp_path, TEXTS[:50])
    restart()
    wait(monkeypatch, 2 * DAY)
    connect = sqlite3.connect

    def read_only(file, **options):  # Permissions would not stop root.
        return connect(f"{file.as_uri()}?mode=ro", uri=True, **options)

    monkeypatch.setattr(sqlite3, "connect", read_only)
    assert scan(tmp_path) == TEXTS[50:]
    assert caplog.text.count("can't grow") == 1
    assert size(tmp_path) > 0


@pytest.mark.parametrize(("lock", "n_read"), [("IMMEDIATE", 10), ("EXCLUSIVE", 0)])
def test_a_lock_that_stays_is_waited_for_once(monkeypatch, tmp_path, lock, n_read):
    monkeypatch.setenv("MODAL_BEMPS_MEMORY_GB", "0")
    monkeypatch.setattr(cache, "_LOCK_SECONDS", 0.01)
    scan(tmp_path, TEXTS[:10])
    connect, timeouts = sqlite3.connect, []

    def watched(file, timeout):
        timeouts.append(timeout)
        return connect(file, timeout=timeout)

    with closing(connect(tmp_path / FILE_NAME)) as other:
        other.execute(f"BEGIN {lock}")
        monkeypatch.setattr(sqlite3, "connect", watched)
        assert scan(tmp_path) == TEXTS[n_read:]
    assert not any(timeouts[3:])
    assert scan(tmp_path) == TEXTS[10:]
    assert timeouts[-1] > 0


def test_a_full_disk_or_an_unusable_folder_costs_only_time(tmp_path, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        computed = scan(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (computed, caplog.text.count("can't grow")) == (TEXTS, 1)
    restart()
    assert scan(tmp_path) == TEXTS
    restart()
    assert scan(tmp_path) == []
    (tmp_path / "file").touch()
    assert (scan(tmp_path / "file"), scan(tmp_path / "file")) == (TEXTS, [])
    clear_cache(tmp_path / "file")


def killed_while_writing(folder):
    scan(folder, TEXTS[:10])
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size(folder) + 50_000,) * 2)
    scan(folder)


def test_processes_share_a_folder_and_one_may_die_writing(tmp_path):
    context = get_context("spawn")
    victim = context.Process(target=killed_while_writing, args=(tmp_path,))
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGXFSZ
    assert (tmp_path / f"{FILE_NAME}-journal").exists()
    assert scan(tmp_path, TEXTS[:20]) == TEXTS[10:20]
    with ProcessPoolExecutor(2, context) as pool:
        computed = list(pool.map(scan, [tmp_path] * 2, [TEXTS, TEXTS[::-1]]))
    assert {*computed[0], *computed[1]} == set(TEXTS[20:])
    assert scan(tmp_path) == []


def test_a_bad_limit_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("MODAL_BEMPS_CACHE_GB", "lots")
    with pytest.raises(ValueError, match=r"MODAL_BEMPS_CACHE_GB.*'lots'"):
        scan(tmp_path)


def test_threads_compute_each_row_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        computed = list(pool.map(scan, [tmp_path] * 4))
    assert sorted(text for texts in computed for text in texts) == sorted(TEXTS)


def test_many_small_calls_leave_one_private_file(tmp_path):
    for text in TEXTS:
        scan(tmp_path, [text])
    restart()
    assert scan(tmp_path) == []
    assert list(tmp_path.iterdir()) == [tmp_path / FILE_NAME]
    assert (tmp_path / FILE_NAME).stat().st_mode & 0o077 == 0
    assert size(tmp_path) < 1.3 * sum(feature(text).nbytes for text in TEXTS)


def test_no_text_is_stored(tmp_path):
    scan(tmp_path, ["3_1_4_1_5"])
    assert b"3_1_4_1_5" not in (tmp_path / FILE_NAME).read_bytes()


def test_clearing_leaves_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    scan(tmp_path)
    clear_cache(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
