import numpy as np
import pytest

from kvferry.kernels.cuda.attention.tiles import Tiles, load_table, save_table, table_path
from kvferry.kernels.cuda.attention.work_list import MOST_PARTS, Division


def test_every_piece_of_any_step_is_listed_once_within_the_room_that_a_graph_has():
    random = np.random.default_rng(0)
    for _ in range(300):
        share, short_pairs, window, parts = map(random.choice, ([1, 4, 7], [0, 32], [100, 1 << 30], [1, 9, 66]))
        division = Division(share, 128, short_pairs, window, parts)
        counts = random.choice([1, 1, 1, 5, 9, 33, 300], random.integers(1, 40))
        lengths = counts + random.choice([0, 50, 700, 30_000], len(counts))
        long, short = division.items(np.array([0, *counts.cumsum()], np.int32), lengths.astype(np.int32))

        most_long, most_short = division.most_items(counts.sum(), len(counts))
        assert len(long) <= most_long and len(short) <= most_short
        assert (short[division.most_split :, 2] == 1).all() and (short[:, 2] <= MOST_PARTS).all()
        for sequence, count in enumerate(counts):
            tiles, own_parts = long[long[:, 0] == sequence], short[short[:, 0] == sequence]
            if count * share > short_pairs:
                assert sorted(tiles[:, 1]) == list(range(-(-count * share // 128))) and not len(own_parts)
            else:
                assert own_parts[:, 1].tolist() == list(range(own_parts[0, 2])) and not len(tiles)


def test_a_long_decode_row_keeps_its_parts_beside_a_prompt():
    long, short = Division(4, 128, 32, 1 << 30, 66).items(np.array([0, 512, 513]), np.array([512, 8000]))
    assert set(long[:, 0]) == {0} and short.tolist() == [[1, part, MOST_PARTS] for part in range(MOST_PARTS)]


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 2, "tiles": {}}', '{"version": 1, "tiles": {"a": [1]}}'])
def test_a_tile_table_belongs_to_its_card_and_a_bad_one_is_ignored(tmp_path, monkeypatch, caplog, text):
    monkeypatch.setenv("KVFERRY_CACHE_DIR", str(tmp_path))
    table = {"decode": Tiles(16, 128, 4, 2)}
    save_table("NVIDIA H100/PCIe", table)
    assert load_table("NVIDIA H100/PCIe") == table and load_table("NVIDIA A100") == {} and not caplog.text
    table_path("NVIDIA H100/PCIe").write_text(text)
    assert load_table("NVIDIA H100/PCIe") == {} and "--tune" in caplog.text
