import re

import pytest

from runner.errors import UsageError
from runner.plan import data, request

LINES = '{"text": "Café au lait"}\n{"prompt": "2+2?", "completion": "4"}\n'
READ = [("", "Café au lait"), ("2+2?\n", "4")]


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, name="data.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return data.read(tmp_path / name)

    return save_and_read


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (LINES, "data.jsonl"),
        (LINES, "data.txt"),
        (LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"), "DATA.JSONL"),
        (LINES.rstrip().encode("utf-16"), "data.jsonl"),
        (LINES.replace("text", "Text") + '{"text": " "}\n{"text": null}', "data.jsonl"),
        ("[\n" + LINES.rstrip().replace("\n", ",\n") + "\n]", "data.json"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content, name):
    assert read(content, name) == READ


def test_plain_text_instructions_and_chats_are_documents_too(read):
    assert read("One.\r\n\r\n[Two] \u2028 halves.", "a.txt") == [("", "One.\n"), ("", "[Two] \u2028 halves.\n")]
    assert read('{"instruction": "Add", "input": "2 2", "output": "4"}') == [("Add\n2 2\n", "4")]
    chat = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}'
    assert read(chat) == [("user: Hi\n", "assistant: Yes\n")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '\n{"text": "cut', "line 4, column 10"),
        ('{"body": "x"}', "line 1 has no text that can be used among: body"),
        ("\n\n", "holds no text"),
        (b"\x1f\x8b\x08\x00", "is not UTF-8 text"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cure(read, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(content)


def test_a_model_is_a_file_a_folder_or_a_hub_name(tmp_path):
    (tmp_path / "my model").mkdir()
    with pytest.raises(UsageError, match=r"has no config\.json"):
        request.read([f"matrix.model={tmp_path / 'my model'}"])
    (tmp_path / "my model" / "config.json").touch()
    planned = request.read([f"matrix.model=smollm2-135m,org/name,{tmp_path / 'my model'}"]).plan
    sources = [model.source for model in planned.models.values()]
    assert sources == ["HuggingFaceTB/SmolLM2-135M", "org/name", str(tmp_path / "my model")]
    assert all(re.fullmatch(r"[\w-]+", cell.id) for cell in planned.cells)
