import os
import resource
import signal
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modal_bemps import clear_cache
from modal_bemps.networks import cache
from modal_bemps.networks.cache import Shards, all_shards

TEXTS = [str(number) for number in range(100)]


def feature(text):
    return torch.full((1 + int(text) % 3, 500), int(text), dtype=torch.float16)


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
            settings=(kind,),
            cache_dir=folder,
            device=torch.device("cpu"),
        )
        assert all(map(torch.equal, values, map(feature, chunk)))
    return computed


def restart():
    clear_cache(False)


def size(folder):
    return sum(shard.stat().st_size for shard in all_shards(folder))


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
    monkeypatch.setenv("MODAL_BEMPS_MEMORY_GB", "0.0001")
    for kind in "ab":
        assert (scan(tmp_path, kind=kind), scan(tmp_path, kind=kind)) == (TEXTS, [])
        held = sum(v.nbytes for each in cache._CACHES.values() for v in each.memory.values())
        assert 0 < held <= 100_000


def test_a_pool_beyond_the_limit_keeps_a_stable_part(monkeypatch, tmp_path):
    monkeypatch.setenv("MODAL_BEMPS_MEMORY_GB", "0")
    monkeypatch.setenv("MODAL_BEMPS_CACHE_GB", "0.00011")
    scan(tmp_path)
    assert scan(tmp_path) == scan(tmp_path) == TEXTS[50:]
    assert size(tmp_path) <= 110_000


def test_idle_features_make_room_for_new_ones(monkeypatch, tmp_path):
    monkeypatch.setenv("MODAL_BEMPS_CACHE_GB", "0.00025")
    scan(tmp_path)
    for shard in all_shards(tmp_path):
        os.utime(shard, (0, 0))
    scan(tmp_path, kind="b")
    restart()
    assert scan(tmp_path, kind="b") == []
    assert size(tmp_path) <= 250_000


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(
    at=st.integers(0, 700) | st.integers(0, 20_000),
    damage=st.sampled_from(["flip", "cut", "delete"]),
)
def test_a_damaged_file_costs_only_time(monkeypatch, tmp_path, at, damage):
    monkeypatch.setenv("MODAL_BEMPS_MEMORY_GB", "0")
    clear_cache(tmp_path)
    scan(tmp_path, TEXTS[:10])
    if at % 2:  # Damage to a file that this process has already indexed.
        scan(tmp_path, TEXTS[:10])
    (shard,) = all_shards(tmp_path)
    content = bytearray(shard.read_bytes())
    content[at % len(content)] ^= 4
    shard.write_bytes(content[:at] if damage == "cut" else content)
    if damage == "delete":
        shard.unlink()
    scan(tmp_path, TEXTS[:10])
    assert scan(tmp_path, TEXTS[:10]) == []


def test_a_full_disk_or_an_unusable_folder_costs_only_time(tmp_path, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        computed = scan(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (computed, all_shards(tmp_path), caplog.text.count("can't grow")) == (TEXTS, [], 1)
    (tmp_path / "file").touch()
    assert (scan(tmp_path / "file"), scan(tmp_path / "file")) == (TEXTS, [])


def killed_while_writing(folder):
    scan(folder, TEXTS[:10])
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    scan(folder)


def test_processes_share_a_folder_and_one_may_die_writing(tmp_path):
    context = get_context("spawn")
    victim = context.Process(target=killed_while_writing, args=(tmp_path,))
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGXFSZ
    assert scan(tmp_path, TEXTS[:20]) == TEXTS[10:20]
    with ProcessPoolExecutor(2, context) as pool:
        computed = list(pool.map(scan, [tmp_path] * 2, [TEXTS, TEXTS[::-1]]))
    assert {*computed[0], *computed[1]} == set(TEXTS[20:])
    assert scan(tmp_path) == []


def test_a_bad_limit_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("MODAL_BEMPS_CACHE_GB", "lots")
    with pytest.raises(ValueError, match=r"MODAL_BEMPS_CACHE_GB.*'lots'"):
        scan(tmp_path)


def test_many_small_calls_leave_few_files(tmp_path):
    for text in TEXTS:
        scan(tmp_path, [text])
        if int(text) % 2:
            restart()
        assert len(all_shards(tmp_path)) <= 8
    assert scan(tmp_path) == []
    assert size(tmp_path) < 1.05 * sum(feature(text).nbytes for text in TEXTS)


def test_entries_that_another_process_has_merged_are_still_found(tmp_path):
    reader, writer = Shards(tmp_path, "a"), Shards(tmp_path, "a")
    for text in TEXTS[:20]:
        writer.write({text.encode().ljust(16): feature(text)}, limit=10**9)
        (value,) = reader.read([b"0".ljust(16)]).values()
        assert torch.equal(value, feature("0"))
