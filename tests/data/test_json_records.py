import gzip
import json
import random

import pytest

from paramreg.data import decoding
from paramreg.data.kept import read_kept
from paramreg.data.prompts import Prompts
from paramreg.errors import DataError


@pytest.mark.parametrize("indent", [None, 0, 2, "\t"])
@pytest.mark.parametrize("name", ["data.json", "data.txt.gz"])
def test_an_array_reads_like_json_lines_wherever_its_chunks_end(
    tmp_path, monkeypatch, indent, name
):
    rng = random.Random(0)
    texts = ["".join(rng.choices('aé北 \n"\\[]{},\u2028', k=rng.randint(1, 30))) for _ in range(20)]
    records = [{"id": number, "text": text, "x": [{}]} for number, text in enumerate(texts)]
    content = f"\n {json.dumps(records, indent=indent, ensure_ascii=False)}\n".replace("\n", "\r\n")
    path = tmp_path / name
    path.write_bytes(gzip.compress(content.encode("utf-16")) if "gz" in name else content.encode())
    monkeypatch.setenv("PARAMREG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(decoding, "_CHUNK", 23)
    assert [passage.text for passage in Prompts.from_file(path, 100)] == texts
    assert list(read_kept(path, ["id"])) == [{"id": number} for number in range(20)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n{"text": "b}\n]', "line 3: not valid JSON"),
        ('[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON .expected ','"),
        ('[{"text": "a"},\n', "line 2: not valid JSON"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*more after the array"),
        ('[{"text": "a"}, {"question": "b"}]', "record 2: there is nothing to learn"),
        ('[{"text": "a"}, "b"]', "record 2: not a JSON object"),
        ("[]", "is empty"),
    ],
)
def test_a_fault_in_an_array_is_located(tmp_path, content, message):
    (tmp_path / "data.json").write_text(content)
    with pytest.raises(DataError, match=message):
        Prompts.from_file(tmp_path / "data.json", 100)
