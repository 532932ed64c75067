import json
import re

import pytest

from runner.errors import UsageError
from runner.plan import request
from runner.plan.dataset import data_file

LINES = '{"text": "Café au lait"}\n{"prompt": "2+2?", "completion": "4"}\n'
READ = [("", "Café au lait"), ("2+2?\n", "4")]


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, name="data.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return data_file.read(tmp_path / name)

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
        pytest.param(LINES + '{"text": ' + "[" * 200_000, "line 3: the JSON nests too deeply", id="deep line"),
        pytest.param("[" * 200_000, "line 1: the JSON nests too deeply", id="deep list"),
        pytest.param('{"id": ' + "1" * 5000 + "}", "line 1: a number is too long", id="long number"),
        ('{"conversations": [{"speaker": "a", "says": "b"}]}', "line 1 has no text that can be used"),
        (b"\x1f\x8b\x08\x00", "is not UTF-8 text"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_what_to_do(read, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(content)


TABLE = 'id,prompt,completion\n1,"Name a colour","Blue,\nor ""red"""\n2,Add,5\n'


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (TABLE, "data.csv"),
        (TABLE.replace("\n", "\r\n").encode("utf-8-sig"), "DATA.CSV"),
        ('Prompt;Completion;\nName a colour;"Blue,\nor ""red""";\n;;\nAdd;5;', "data.csv"),
        ('prompt\tcompletion\nName a colour\t"Blue,\nor ""red"""\nAdd\t5'.encode("utf-16"), "data.tsv"),
        ("\nMy prompts,,\n\n" + TABLE, "data.csv"),
        (TABLE.replace("2,Add", "id,prompt,completion\n2,Add"), "data.csv"),
        ('text, prompt, completion\n, Name a colour, "Blue,\nor ""red"""\n, Add, 5', "data.csv"),
    ],
)
def test_a_table_is_read_by_its_header(read, content, name):
    assert read(content, name) == [("Name a colour\n", 'Blue,\nor "red"'), ("Add\n", "5")]


def test_a_cell_can_be_long(read):
    assert read("text\n" + "a" * 200_000, "data.csv") == [("", "a" * 200_000)]


def test_plain_text_that_looks_like_a_table_stays_plain_text(read):
    assert read("text,label\nYes,1", "a.txt") == [("", "text,label\n"), ("", "Yes,1\n")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,kind,body\n1,text,Hello", "no column that can be used in its header: id,kind,body"),
        (TABLE + "3,Count,1, 2 and 3", "line 5 has 4 cells, and the header has 3"),
        (TABLE + '3,Count,"1\n4,Add,6', "line 5: the row cannot be read"),
        ("text,Text\na,b", "two columns are named text"),
        ("messages\nHello", "Write the messages in this cell as a JSON list"),
        ("prompt,completion\n", "holds no text"),
    ],
)
def test_a_bad_table_is_refused_with_the_place_and_what_to_do(read, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(content, "data.csv")


HI, YES = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": SHAREGPT},
        {"conversations": [HI, YES]},
        {"messages": SHAREGPT, "text": None},
        {"messages": [HI | {"content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}, YES]},
        {"messages": [HI, {"role": "assistant", "content": None, "tool_calls": []}, YES]},
        {"prompt": [HI], "completion": [YES]},
    ],
)
def test_each_form_of_a_chat_gives_the_same_document(read, record):
    assert read(json.dumps(record) + '\n{"conversations": []}') == [("user: Hi\n", "assistant: Yes\n")]


def test_a_chat_in_a_table_is_json_in_its_cell(read):
    cell = json.dumps(SHAREGPT).replace('"', '""')
    assert read(f'conversations\n"{cell}"', "data.csv") == [("user: Hi\n", "assistant: Yes\n")]


def test_sharegpts_system_field_opens_the_prompt(read):
    ((prompt, _),) = read(json.dumps({"system": "Be brief", "conversations": SHAREGPT}))
    assert prompt == "system: Be brief\nuser: Hi\n"


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(data_file, "LONGEST_LINE", 100)
    with pytest.raises(UsageError, match="line 2 is longer than the limit"):
        read("short\n" + "a" * 200, "a.txt")


def test_a_model_is_a_file_a_folder_or_a_hub_name(tmp_path):
    (tmp_path / "my model").mkdir()
    with pytest.raises(UsageError, match=r"has no config\.json"):
        request.read([f"matrix.model={tmp_path / 'my model'}"])
    (tmp_path / "my model" / "config.json").touch()
    planned = request.read([f"matrix.model=smollm2-135m,org/name,{tmp_path / 'my model'}"]).plan
    sources = [model.source for model in planned.models.values()]
    assert sources == ["HuggingFaceTB/SmolLM2-135M", "org/name", str(tmp_path / "my model")]
    assert all(re.fullmatch(r"[\w-]+", cell.id) for cell in planned.cells)
