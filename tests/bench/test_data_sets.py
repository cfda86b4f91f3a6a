"""What each data set's rows become, and how they are chosen and fitted."""

import argparse
import json

import pytest

from spectre.bench.data import DataError, PromptLimit, Request, add_arguments, load, load_from_arguments


@pytest.fixture
def save(tmp_path):
    def save_rows(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return save_rows


def chat(*turns):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def message(role, content):
    return {"role": role, "content": content}


def v1_row(task, context="the {input} text", question="which one?"):
    return {"_id": task, "dataset": task, "context": context, "input": question}


def v2_row(context="a $Q$ text"):
    choices = {f"choice_{letter}": f"option {letter}" for letter in "ABCD"}
    return {"_id": "x", "context": context, "question": "which one?", **choices}


def prompts(workload):
    return [request.messages[-1]["content"] for request in workload.requests]


def ids(workload):
    return [request.id for request in workload.requests]


def count_words(messages):
    return sum(3 + len(message["content"].split()) for message in messages)


def from_command_line(*words):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return load_from_arguments(parser.parse_args(map(str, words)), seed=0)


REPLY = "word " * 40


@pytest.mark.parametrize(
    "row",
    [
        chat(("human", "你好"), ("gpt", REPLY), ("human", "more"), ("gpt", "no")),
        chat(("bing", "earlier"), ("User", "你好"), ("bard", REPLY)),
        chat(("system", ""), ("human", " "), ("human", "你好"), ("tool", "{}"), ("chatgpt", REPLY)),
        {"conversation": chat(("human", "你好"), ("assistant", REPLY))["conversations"]},
        {"messages": [message("user", [{"type": "text", "text": "你好"}]), message("assistant", REPLY)]},
        {"conversation": [{"human": "你好", "assistant": REPLY}]},
    ],
)
def test_sharegpt_forms_give_the_first_user_turn_and_its_reply_length(save, row):
    workload = load("sharegpt", save([{"id": "a_0", **row}]), count=1)
    assert workload.requests == [Request("a_0", [message("user", "你好")], 50)]


def test_sharegpt_keeps_the_system_turn_and_counts_rows_without_a_user(save):
    rows = [chat(), chat(("system", "be brief"), ("human", "half \ud83d")), chat(("gpt", "alone"))]
    workload = load("sharegpt", save(rows), count=9)
    expected = [message("system", "be brief"), message("user", "half \ufffd")]
    assert workload.requests == [Request("sharegpt-2", expected, 256)]
    assert workload.skipped == {"no user turn": 2}


def test_sharegpt_does_not_guess_at_an_unknown_speaker(save):
    rows = [chat(("visitor", "first"), ("human", "second")), chat(("tool", "{}"), ("human", "third"))]
    workload = load("sharegpt", save(rows), count=9)
    assert (prompts(workload), workload.skipped) == (["third"], {"unknown role": 1})


def test_mrcr_sends_the_whole_conversation_with_room_for_the_answer(save):
    turns = [message("user", "examples"), message("user", "a poem"), message("assistant", "la")]
    row = {"prompt": json.dumps([*turns, message("user", "again")]), "answer": "x" * 2000}
    (request,) = load("mrcr", save([row]), count=1).requests
    assert request == Request("mrcr-1", [*turns, message("user", "again")], 750)


@pytest.mark.parametrize(
    ("dataset", "row", "cause"),
    [
        ("mrcr", {"prompt": "[{"}, "not a JSON list of messages"),
        ("mrcr", {"prompt": [message("narrator", "x")]}, "unknown role 'narrator'"),
        ("sharegpt", {"conversations": ["hello"]}, "turn 1 should be an object"),
        ("sharegpt", {"conversations": [{"from": "human"}]}, "turn 1 needs 'from' and 'value'"),
        ("spec-bench", {"turns": "hello"}, "list of strings"),
        ("longbench", v2_row() | {"dataset": "qasper"}, "no 'input' field"),
        ("longbench", v2_row(), "no 'input' field"),
        ("longbench-v2", v1_row("qasper"), "no 'question' field"),
    ],
)
def test_a_malformed_row_is_reported(save, dataset, row, cause):
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        load(dataset, save([row]), count=1)


def test_math500_and_spec_bench(save):
    (math,) = load("math500", save([{"problem": "Find {x}."}]), count=1).requests
    assert (math.id, math.max_tokens) == ("math500-1", 1024)
    assert math.messages[0]["content"].startswith("Find {x}.")
    rows = [{"question_id": 7.0, "turns": ["first", "second"]}, {"question_id": 8, "turns": []}]
    workload = load("spec-bench", save(rows), count=2)
    assert workload.requests == [Request("7", [message("user", "first")], 1024)]
    assert workload.skipped == {"empty prompt": 1}


def test_longbench_tasks_have_their_own_caps_and_can_be_picked(save, tmp_path):
    save([v1_row("hotpotqa")], "hotpotqa.jsonl")
    save([v1_row("qasper")], "qasper_e.jsonl")
    save([v1_row("multi_news", question="")], "multi_news.jsonl")
    workload = load("longbench", tmp_path, count=9)
    assert [request.max_tokens for request in workload.requests] == [32, 512, 128]
    assert all("the {input} text" in prompt for prompt in prompts(workload))
    assert "which one?" in prompts(workload)[0]

    options = ("--dataset", "longbench", "--dataset-path", tmp_path, "--longbench-task")
    assert ids(from_command_line(*options, "qasper_e,hotpotqa")) == ["hotpotqa", "qasper"]
    with pytest.raises(DataError, match=r"no rows of the task hotpot; .* hotpotqa, multi_news, qasper_e"):
        from_command_line(*options, "hotpot")


def test_longbench_takes_template_and_length_files(save, tmp_path):
    templates = save([{"qasper": "<{context}|{input}>"}], "dataset2prompt.json")
    lengths = save([{"qasper": 7}], "dataset2maxlen.json")
    options = ("--dataset", "longbench", "--longbench-templates", templates, "--longbench-lengths", lengths)
    workload = from_command_line(*options, "--dataset-path", save([v1_row("qasper_e")]))
    assert workload.requests == [Request("qasper_e", [message("user", "<the {input} text|which one?>")], 7)]
    with pytest.raises(DataError, match="file lacks the task 'trec'"):
        from_command_line(*options, "--dataset-path", save([v1_row("trec")]))
    with pytest.raises(DataError, match=r"give dataset2prompt\.json"):
        load("longbench", tmp_path, count=1, templates=lengths)


def test_longbench_v2_templates(save, tmp_path):
    rows = save([v2_row()])
    (own,) = load("longbench-v2", rows, count=1).requests
    assert own.max_tokens == 128
    assert all(part in own.messages[0]["content"] for part in ("a $Q$ text", "which one?", "option D"))

    template = tmp_path / "0shot_cot.txt"
    template.write_bytes(b"\xef\xbb\xbf$DOC$\r\n$Q$ $C_B$")
    (given,) = load("longbench-v2", rows, count=1, templates=template).requests
    assert given == Request("x", [message("user", "a $Q$ text\nwhich one? option B")], 1024)

    template.write_text("$Q$ $COT$")
    with pytest.raises(DataError, match="earlier pass"):
        load("longbench-v2", rows, count=1, templates=template)


def test_the_seed_decides_the_sample_and_a_full_count_keeps_file_order(save):
    path = save([{"id": n, "question": "why"} for n in range(200)])
    sample = ids(load("gsm8k", path, count=20, seed=1))
    assert len(set(sample)) == 20
    assert min(map(int, sample)) < 50 and max(map(int, sample)) > 150
    assert ids(load("gsm8k", path, count=5, seed=1)) == sample[:5]
    assert ids(load("gsm8k", path, count=20, seed=2)) != sample
    assert ids(load("gsm8k", path, count=200, seed=1)) == [str(n) for n in range(200)]


def test_repeated_ids_are_told_apart(save):
    assert ids(load("longbench-v2", save([v2_row()] * 3), count=3)) == ["x", "x#2", "x#3"]


def test_longbench_is_cut_in_the_middle_by_characters(save):
    path = save([v2_row("start " + "filler " * 999 + "finish"), v2_row()])
    workload = load("longbench-v2", path, count=2, max_prompt_chars=501)
    cut = prompts(workload)[0]
    assert len(cut) == 501
    assert cut.startswith("start") and "finish" in cut and "option D" in cut
    assert (workload.shortened, workload.skipped) == (1, {})


def test_longbench_fills_the_context_without_tokenizing_the_whole_document(save):
    counted_chars = []

    def count(messages):
        counted_chars.append(len(messages[0]["content"]))
        return count_words(messages)

    path = save([v2_row("start " + "ab " * 500_000 + "finish")])
    workload = load("longbench-v2", path, count=1, fit=PromptLimit(1000, count))
    (request,) = workload.requests
    assert 950 < count_words(request.messages) + request.max_tokens <= 1000
    assert prompts(workload)[0].startswith("start") and "option D" in prompts(workload)[0]
    assert workload.shortened == 1
    assert sum(counted_chars) < 30_000


def test_a_longbench_row_whose_output_fills_the_context_is_skipped(save):
    path = save([v1_row("gov_report"), v1_row("hotpotqa")])
    workload = load("longbench", path, count=2, fit=PromptLimit(512, count_words))
    assert ids(workload) == ["hotpotqa"]
    assert workload.skipped == {"too long for the model's context": 1}


def test_over_long_chats_are_skipped_and_others_take_their_place(save):
    lengths = [87, 88, 5000] * 10
    path = save([{"prompt": json.dumps([message("user", "a " * words)])} for words in lengths])
    fit = PromptLimit(100, count_words)
    workload = load("mrcr", path, count=10, max_tokens=10, fit=fit)
    assert ids(workload) == [f"mrcr-{n}" for n in range(1, 31, 3)]
    assert (workload.skipped, workload.shortened) == ({"too long for the model's context": 20}, 0)
    assert prompts(load("mrcr", path, count=4, max_tokens=10, fit=fit)) == ["a " * 87] * 4
    assert load("mrcr", path, count=4, max_prompt_chars=174).skipped == {"longer than --max-prompt-chars": 20}
    with pytest.raises(DataError, match=r"every row was skipped .*: 30"):
        load("mrcr", path, count=4, max_prompt_chars=5)


def test_no_dataset_gives_the_built_in_prompts():
    assert len(set(prompts(from_command_line()))) == 16
    workload = from_command_line("--num-prompts", 3, "--max-tokens", 9)
    assert [request.max_tokens for request in workload.requests] == [9, 9, 9]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--num-prompts 0", "--num-prompts is 0"),
        ("--max-tokens -1", "--max-tokens is -1"),
        ("--dataset-path rows.json", "add --dataset"),
        ("--longbench-task trec", "applies only"),
        ("--longbench-templates x", "applies only"),
        ("--longbench-lengths x", "applies only"),
    ],
)
def test_options_that_make_no_sense_are_refused(words, expected):
    with pytest.raises(DataError, match=expected):
        from_command_line(*words.split())
