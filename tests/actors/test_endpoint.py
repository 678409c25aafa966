"""What OpenAI's client gets from an address, and which tokens its calls leave to train on."""

import asyncio
import functools
import json
from urllib.parse import urlsplit

import httpx
import openai
import pytest

import asyncrl
from asyncrl.models.config import ModelConfig
from tests.agents import (
    BRACKETS,
    CALL,
    FIND,
    NO_TOOLS,
    READS_BRACKETS,
    TAGGED,
    make_speller,
    say,
    served,
)

ASKED = say("user", "q")
DANGLING = {"properties": {"key": {"$ref": "#/$defs/Key"}}}
LONG = "One two three four five six seven eight nine ten."


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    return make_speller(tmp_path_factory.mktemp("speller"))


def in_event_loop(test):
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


async def streamed(each, **parameters):
    """The pieces of content, and the completion that the client makes of all the chunks."""
    arguments = {"stream": True, "stream_options": {"include_usage": True}}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    pieces = []
    async for chunk in await each.ask(**arguments, **parameters):
        state.handle_chunk(chunk)
        pieces += [x.delta.content for x in chunk.choices if x.delta.content]
    return pieces, state.current_completion_snapshot


def answered(message, output="x"):
    return [message, *(say("tool", output) | {"tool_call_id": x.id} for x in message.tool_calls)]


@in_event_loop
async def test_a_reply_has_its_text_usage_and_log_probabilities(speller):
    async with served(speller, "hi") as each:
        reply = await each.ask(logprobs=True)
        assert [x.id async for x in each.client.models.list()] == ["tiny"]
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == ("hi", "stop")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (4, 3, 7)
    assert [(x.token, x.logprob) for x in choice.logprobs.content] == [
        (x, -0.5) for x in ("h", "i", "<end>")
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("parameters", "content", "reason", "trained"),
    [
        ({}, LONG, "stop", LONG + "<end>"),
        ({"max_tokens": 5}, "One t", "length", "One t"),
        ({"max_tokens": 9000, "max_completion_tokens": 11}, LONG[:11], "length", LONG[:11]),
        ({"stop": "three four"}, "One two ", "stop", "One two three four"),
        ({"stop": ["six", "five", "four!"]}, "One two three four ", "stop", LONG[:23]),
    ],
)
@in_event_loop
async def test_a_reply_ends_where_it_is_asked_to(
    speller, stream, parameters, content, reason, trained
):
    async with served(speller, LONG) as each:
        reply = (await streamed(each, **parameters))[1] if stream else await each.ask(**parameters)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (content, reason)
    assert each.sequences() == [f"<user>q<end><assistant>«{trained}»"]
    assert reply.usage.completion_tokens == len(trained.replace("<end>", "."))


@in_event_loop
async def test_a_stream_starts_before_its_reply_ends_and_what_was_sent_is_trained_on(speller):
    async with served(speller, LONG) as each:
        each.model.gate.clear()
        async with await each.ask(stream=True) as stream:
            assert [(await anext(stream)).choices[0].delta.content for _ in "12"] == ["", "One two"]
        await each.model.dropped.wait()
    assert each.address.left_open
    assert each.sequences() == ["<user>q<end><assistant>«One two »"]


@in_event_loop
async def test_a_reply_that_the_client_gave_up_on_is_not_trained_on_and_its_retry_is(speller):
    async with served(speller, LONG, "ok") as each:
        each.model.gate.clear()
        first = asyncio.ensure_future(each.ask(stop="!"))
        await each.model.held.wait()
        first.cancel()
        await each.model.dropped.wait()
        each.model.gate.set()
        await each.ask(stop="!")
    assert each.sequences() == ["<user>q<end><assistant>«ok<end>»"]


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": 1},
        {"top_p": 0.9},
        {"frequency_penalty": 0.1},
        {"presence_penalty": 1},
        {"logit_bias": {"1": 5}},
        {"seed": 0},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "find"}}},
        {"response_format": {"type": "json_object"}},
        {"top_logprobs": 2},
        {"store": True},
        {"reasoning_effort": "low"},
        {"functions": [FIND["function"]]},
        {"top_k": 5},
        {"max_tokens": 0},
        {"n": "two"},
        {"stop": [""]},
        {"stream_options": {"continuous_usage_stats": True}},
        {"tools": [{"type": "custom", "custom": {"name": "a"}}]},
        {"tools": [FIND | {"function": {"name": "a", "strict": True, "parameters": {"type": 1}}}]},
        {"tools": [FIND | {"function": {"name": "a", "strict": True, "parameters": DANGLING}}]},
        {"messages": []},
        {"messages": [say("function", "a")]},
        {"messages": [say("user", [{"type": "image_url", "image_url": {"url": "data:"}}])]},
        {"messages": [ASKED | {"audio": {"id": "a"}}]},
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a"}}]}]},
    ],
    ids=lambda x: next(iter(x)),
)
@in_event_loop
async def test_what_cannot_be_honoured_is_refused_by_name(speller, parameters):
    async with served(speller) as each:
        with pytest.raises(openai.BadRequestError) as refusal:
            await each.ask(stream=True, extra_body=parameters)
    assert refusal.value.param == next(iter(parameters))
    assert refusal.value.type == "invalid_request_error"
    assert not each.log.calls


@in_event_loop
async def test_values_that_change_nothing_are_accepted(speller):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "<end>"}]
    earlier = {"role": "assistant", "content": None, "refusal": None, "tool_calls": []}
    async with served(speller, CALL) as each:
        reply = await each.ask(
            [say("developer", "rules"), say("user", parts), earlier],
            **{"temperature": 0.7, "top_p": 1.0, "n": 1, "seed": None, "frequency_penalty": 0},
            **{"user": "u", "metadata": {"a": "b"}, "store": False, "logprobs": False},
            **{"response_format": {"type": "text"}, "tools": [FIND], "tool_choice": "none"},
        )
    assert reply.choices[0].message.content == CALL
    assert each.model.prompts == ["<system>rules<end><user>a<end><end><assistant><end><assistant>"]
    assert each.log.calls[0].prompt.count(0) == 3  # The user's <end> is only text.


@in_event_loop
async def test_too_long_a_prompt_and_too_many_calls_are_refused(speller):
    async with served(speller, *"123456789") as each:
        with pytest.raises(openai.BadRequestError, match=r"length is 600 .* have 703") as refusal:
            await each.ask("w" * 700)
        assert (refusal.value.param, refusal.value.code) == ("messages", "context_length_exceeded")
        for _ in range(9):
            await each.ask()
        with pytest.raises(openai.BadRequestError, match=r"algo\.max_calls=10"):
            await each.ask()


@in_event_loop
async def test_only_the_secret_path_on_loopback_answers_and_only_until_it_closes(speller):
    async with served(speller) as each, httpx.AsyncClient() as http:
        parts = urlsplit(each.url)
        assert parts.hostname == "127.0.0.1" and len(parts.path) > 32
        for path in ("/v1/models", f"/x{parts.path[1:]}/models", f"{parts.path}/responses"):
            response = await http.get(f"http://{parts.netloc}{path}")
            assert (response.status_code, set(response.json())) == (404, {"error"})
        response = await http.post(f"{each.url}/chat/completions", content=b"{")
        assert response.status_code == 400
        each.address.close()
        with pytest.raises(openai.NotFoundError, match="episode has ended"):
            await each.ask()


@pytest.mark.parametrize("stream", [False, True])
@in_event_loop
async def test_tool_calls_are_parsed_and_the_next_call_goes_on_from_their_tokens(speller, stream):
    text = f"Let me see. {CALL}\n{CALL}"
    async with served(speller, text, "ab") as each:
        first = (await streamed(each, tools=[FIND]))[1] if stream else await each.ask(tools=[FIND])
        message, calls = first.choices[0].message, first.choices[0].message.tool_calls
        assert (message.content, first.choices[0].finish_reason) == ("Let me see.", "tool_calls")
        assert [json.loads(x.function.arguments) for x in calls] == [{"key": "a"}] * 2
        assert calls[0].id != calls[1].id
        rewritten = [
            {"id": x.id, "function": {"name": "find", "arguments": '{ "key" : "\\u0061" }'}}
            for x in calls
        ]
        echo = say("assistant", " Let me see.\n") | {"tool_calls": rewritten}
        await each.ask([ASKED, echo, *answered(message)[1:]], tools=[FIND])
    assert each.sequences() == [
        f"[find]<user>q<end><assistant>«{text}<end>»<tool>x<end><tool>x<end><assistant>«ab<end>»"
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "Hm, let me think <tool_call>{oops}</tool_call>",
        '<tool_call>["find"]</tool_call>',
        '<tool_call>{"name":"find","arguments":5}</tool_call>',
        CALL.replace("find", "lose"),
        CALL.replace('"a"', "1"),
        CALL.replace('"a"', '"\\ud800"'),
        CALL.replace('"a"', '"a","b":NaN'),
        CALL.removesuffix("</tool_call>"),
        f" {CALL}<tool_call>{{",
    ],
)
@in_event_loop
async def test_a_malformed_call_reaches_the_agent_as_plain_text(speller, text, stream):
    tools = [FIND | {"function": FIND["function"] | {"strict": True}}]
    async with served(speller, text) as each:
        reply = (await streamed(each, tools=tools))[1] if stream else await each.ask(tools=tools)
    (choice,) = reply.choices
    assert (choice.message.content, choice.message.tool_calls) == (text, None)
    assert choice.finish_reason == "stop"


@in_event_loop
async def test_a_call_that_is_cut_off_is_plain_text(speller):
    async with served(speller, CALL) as each:
        reply = await each.ask(tools=[FIND], max_tokens=CALL.index("</"))
    assert (reply.choices[0].message.tool_calls, reply.choices[0].finish_reason) == (None, "length")


@in_event_loop
async def test_without_parallel_calls_a_reply_ends_at_its_first(speller):
    async with served(speller, CALL * 2, "ok") as each:
        message = (await each.ask(tools=[FIND], parallel_tool_calls=False)).choices[0].message
        assert (message.content, len(message.tool_calls)) == (None, 1)
        await each.ask([ASKED, *answered(message)], tools=[FIND])
    assert each.sequences() == [
        f"[find]<user>q<end><assistant>«{CALL}»<end><tool>x<end><assistant>«ok<end>»"
    ]


@in_event_loop
async def test_a_tokenizers_own_response_template_reads_calls_and_reasoning(tmp_path):
    text = '<think>hm</think>((find {"key":"a"}))'
    async with served(make_speller(tmp_path, BRACKETS, READS_BRACKETS), text, LONG, LONG) as each:
        message = (await each.ask(tools=[FIND])).choices[0].message
        assert (message.reasoning_content, message.tool_calls[0].function.name) == ("hm", "find")
        pieces, _ = await streamed(each, messages=[ASKED, *answered(message)], tools=[FIND])
        assert "".join(pieces) == LONG and len(pieces) > 3
        await each.ask([say("user", "other"), *answered(message)], tools=[FIND])
    assert f"«{text}<end>»<tool>x<end>" in each.sequences()[0]
    assert '<assistant>((find {"key": "a"}))<end><tool>x<end>' in each.sequences()[1]


@in_event_loop
async def test_the_response_template_that_transformers_keeps_for_a_model_is_used(tmp_path):
    template = TAGGED.replace("<assistant>", "<|im_start|>assistant\n")
    template = template.replace("<{{ m.role }}>", "<|im_start|>{{ m.role }}\n")
    folder = make_speller(tmp_path, template, kind="qwen3")
    async with served(folder, f"<think>hm</think>\n{CALL}", "<think>\n\n</think>\n\nw") as each:
        message = (await each.ask(tools=[FIND])).choices[0].message
        assert (await each.ask()).choices[0].message.content == "w"
    assert (message.content, message.reasoning_content) == (None, "hm")
    assert message.tool_calls[0].function.name == "find"


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@in_event_loop
async def test_tools_are_refused_if_nothing_can_read_the_templates_calls(tmp_path, kind):
    async with served(make_speller(tmp_path, BRACKETS, kind=kind)) as each:
        with pytest.raises(openai.BadRequestError, match="response_template") as refusal:
            await each.ask(tools=[FIND])
    assert refusal.value.param == "tools"


@in_event_loop
async def test_a_template_with_no_place_for_tools_gets_one_which_is_exported(tmp_path, capsys):
    import transformers

    folder = make_speller(tmp_path / "model", NO_TOOLS)
    async with served(folder, CALL, "ok", "ok") as each:
        message = (await each.ask(tools=[FIND])).choices[0].message
        await each.ask([ASKED, *answered(message)], tools=[FIND])
        await each.ask([say("user", "other"), *answered(message)], tools=[FIND])
    assert capsys.readouterr().err.count("no place for tools") == 1
    first, second, alone = each.model.prompts
    assert json.dumps(FIND["function"]) in first
    assert second == f"{first}{CALL}<end><tool>x<end><assistant>"
    assert '<tool_call>{"name": "find", "arguments": {"key": "a"}}</tool_call><end>' in alone

    asyncrl.LanguageModel(ModelConfig(pretrained=folder)).save_pretrained(tmp_path / "export")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    render = functools.partial(exported.apply_chat_template, [ASKED], tokenize=False)
    assert render(tools=[FIND], add_generation_prompt=True) == first
    assert render() == "<user>q<end>"


@in_event_loop
async def test_branches_share_their_start_which_is_trained_on_once(speller):
    start = [ASKED, say("assistant", "ab")]
    async with served(speller, "ab", "1", "2", "3") as each:
        await each.ask()
        await each.ask([*start, say("user", "l")])
        await each.ask([*start, say("user", "r")])
        await each.ask([ASKED, say("assistant", "ab, edited"), say("user", "l")])
    assert each.sequences() == [
        "<user>q<end><assistant>«ab<end>»<user>l<end><assistant>«1<end>»",
        "<user>q<end><assistant>ab<end><user>r<end><assistant>«2<end>»",
        "<user>q<end><assistant>ab, edited<end><user>l<end><assistant>«3<end>»",
    ]
    first, _, branch, edited = each.log.calls
    assert branch.prompt[4:7] == first.draft.tokens != edited.prompt[4:7]


@in_event_loop
async def test_the_model_is_not_shown_a_stop_string_that_the_agent_left_out(speller):
    async with served(speller, "go END on", "1", "2") as each:
        await each.ask(stop="END")
        await each.ask([ASKED, say("assistant", "go "), ASKED])
        await each.ask([ASKED, say("assistant", "go END"), ASKED])
    assert each.sequences() == [
        "<user>q<end><assistant>go <end><user>q<end><assistant>«1<end>»",
        "<user>q<end><assistant>«go END»<end><user>q<end><assistant>«2<end>»",
    ]


@in_event_loop
async def test_other_tools_start_another_sequence_and_each_choice_is_one(speller):
    async with served(speller, "1", "2", "3") as each:
        reply = await each.ask(n=2)
        assert [(x.index, x.message.content) for x in reply.choices] == [(0, "1"), (1, "2")]
        await each.ask([ASKED, reply.choices[0].message, ASKED], tools=[FIND])
    assert len(each.sequences()) == 3
    assert each.model.prompts[2].startswith("[find]")
