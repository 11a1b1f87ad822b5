import pytest

from transformer.parallel import devices


@pytest.mark.parametrize(("limit", "expected"), [("max 100000", 64), ("250000 100000", 3), ("9900000 100000", 64)])
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, limit, expected):
    (tmp_path / "cpu.max").write_text(limit + "\n")
    monkeypatch.setattr(devices, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(devices, "_container_cores", devices._container_cores.__wrapped__)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert devices.cpu_count() == expected
