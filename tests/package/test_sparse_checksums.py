import xxhash

from tvm_qwen.package.checksum import checksum

SIZE = 1 << 29


def sparse(path, at, data):
    with path.open("wb") as file:
        file.truncate(SIZE)
        file.seek(at)
        file.write(data)
    return path


def test_a_large_hole_is_hashed_once_and_any_change_is_still_seen(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    hashed, hasher = [], xxhash.xxh3_128

    class Counting:
        def __init__(self, *first):
            self.digest = hasher(*first)
            self.hexdigest = self.digest.hexdigest

        def update(self, data):
            hashed.append(len(data))
            self.digest.update(data)

    first = checksum(sparse(tmp_path / "first", 0, b"weights"))
    assert first.xxh3_128 == xxhash.xxh3_128_hexdigest(b"weights".ljust(SIZE, b"\0"))
    monkeypatch.setattr(xxhash, "xxh3_128", Counting)
    assert checksum(sparse(tmp_path / "copy", 0, b"weights")) == first
    assert sum(hashed) < SIZE // 100
    assert checksum(sparse(tmp_path / "altered", 0, b"weighty")) != first
    assert checksum(sparse(tmp_path / "moved", 1 << 24, b"weights")) != first
