import numpy as np
import pytest

import asyncrl
from asyncrl.models.chat import Chat
from asyncrl.models.config import ModelConfig
from tests.language import make_model


def template(turn="<{{ m.role }}>{{ m.content }}<end>", header="<assistant>"):
    ending = "{% if add_generation_prompt %}" + header + "{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + ending


def only(condition, otherwise=""):
    turn = "<{{ m.role }}>{{ m.content }}<end>"
    return template("{% if " + condition + " %}" + turn + "{% else %}" + otherwise + "{% endif %}")


WHOLE = template()
NO_TOOLS = only("m.role != 'tool'")
ONLY_AFTER_A_CALL = only("m.role != 'tool' or loop.previtem.tool_calls")
ALTERNATING = only("(m.role == 'user') == (loop.index0 is even)", "{{ raise_exception('No.') }}")
FIRST_SYSTEM = only("m.role != 'system' or loop.first")
NO_SYSTEM = only("m.role != 'system'")
ONLY_STRINGS = only("m.content is string")
ONLY_PARTS = template("<{{ m.role }}>{% for x in m.content %}{{ x.text }}{% endfor %}<end>")
THINKS = (
    "<{{ m.role }}>{% if m.role == 'assistant' and loop.last %}<think>\n</think>\n{% endif %}"
    "{{ m.content.split('</think>')[-1] | trim }}<end>"
)


def make_tokenizer(source, around=None):
    """A token for each byte."""
    import tokenizers
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {x: i for i, x in enumerate(["<end>", "<start>", "<plan>", *letters])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if around:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            around, special_tokens=[("<end>", 0), ("<start>", 1)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        bos_token="<start>",
        extra_special_tokens=["<plan>"],
    )
    tokenizer.chat_template = source
    return tokenizer


def tokens_of(tokenizer, messages, later=False, **kwargs):
    import transformers

    chat = Chat(tokenizer, transformers.GenerationConfig(), kwargs)
    return chat.extension([tokenizer.eos_token_id] if later else [], messages)


def seen(source, *messages, **options):
    """The text that the model gets."""
    tokenizer = make_tokenizer(source)
    return tokenizer.decode(tokens_of(tokenizer, list(messages), **options))


def say(role, content, **others):
    return {"role": role, "content": content, **others}


@pytest.mark.parametrize("source", [NO_TOOLS, ONLY_AFTER_A_CALL, ALTERNATING])
def test_a_tools_output_reaches_the_model_under_a_template_with_no_place_for_it(source, capsys):
    text = seen(source, say("tool", "4711", name="find"), say("tool", "user"), later=True)
    assert text == "<user>[tool find]\n4711\n\n[tool]\nuser<end><assistant>"
    assert "no place for a tool message" in capsys.readouterr().err


def test_an_output_that_spells_a_word_of_the_template_is_not_taken_for_rendered():
    text = seen(NO_TOOLS, say("tool", "assistant"), later=True)
    assert text == "<user>[tool]\nassistant<end><assistant>"


@pytest.mark.parametrize("shown", ["m.content", "m.content | trim", "m.content | tojson"])
def test_a_template_that_shows_everything_is_followed_to_the_letter(shown, capsys):
    tokenizer = make_tokenizer(template("<{{ m.role }}>{{ " + shown + " }}<end>"))
    messages = [say("system", "é"), say("user", " a "), say("tool", '"b"\nc', name="find")]
    own = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert tokens_of(tokenizer, messages) == own.input_ids
    assert not capsys.readouterr().err


@pytest.mark.parametrize("source", [NO_SYSTEM, ALTERNATING])
def test_a_system_prompt_reaches_the_model_under_a_template_with_none(source):
    text = seen(source, say("system", "Be brief."), say("user", "Hi"))
    assert text == "<user>[system]\nBe brief.\n\nHi<end><assistant>"


def test_a_later_system_message_reaches_the_model_and_a_tool_keeps_its_role():
    text = seen(FIRST_SYSTEM, say("tool", "4711"), say("system", "Hurry."), later=True)
    assert text == "<tool>4711<end><user>[system]\nHurry.<end><assistant>"


@pytest.mark.parametrize("source", [WHOLE, ONLY_STRINGS, ONLY_PARTS])
@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("ab", "ab"),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b", "image": None}], "ab"),
        ({"code": 4711}, '{"code": 4711}'),
        (0, "0"),
    ],
)
def test_every_form_of_content_reaches_the_model_as_text(source, content, text):
    assert seen(source, say("tool", content), later=True) == f"<tool>{text}<end><assistant>"


def test_the_reasoning_of_a_worked_example_is_kept():
    example = say("assistant", "<think>Carry 1.</think>12")
    text = seen(template(THINKS), say("user", "5+7"), example, say("user", "6+7"))
    assert (
        text == "<user>5+7<end><assistant><think>Carry 1.</think>12<end><user>6+7<end><assistant>"
    )


@pytest.mark.parametrize(
    ("source", "message", "error"),
    [
        (WHOLE, say("user", "a", documents=["b"]), "never see the 'documents' of a user"),
        (None, say("user", "a", tool_calls=[{"id": 1}]), "never see the 'tool_calls'"),
        (WHOLE, say("user", [{"type": "image", "url": "a.png"}]), "part of type image"),
        (WHOLE, say("tool", b"a"), "must be text or fit JSON"),
        (only("m.role == 'assistant'"), say("user", "a"), "leaves out the user message"),
    ],
)
def test_what_cannot_reach_the_model_is_refused_by_name(source, message, error):
    with pytest.raises(ValueError, match=error):
        seen(source, message)


def test_a_key_that_the_template_reads_or_that_is_empty_is_accepted():
    source = template("<{{ m.role }}>{{ m.content }}{{ m.source }}<end>")
    message = say("user", "a", source="b", tool_calls=None, images=[])
    assert seen(source, message) == "<user>ab<end><assistant>"


def test_a_keyword_that_the_template_never_reads_is_named(capsys):
    seen(WHOLE, say("user", "a"), tools=[{"name": "find"}])
    assert "model.template_kwargs.tools" in capsys.readouterr().err


def test_a_template_can_be_given_to_a_model_that_has_none():
    assert seen(None, say("user", "a"), chat_template=WHOLE) == "<user>a<end><assistant>"


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("opening", ["<think>", "<think>\nSo ", "<think>No.</think>It is", ""])
@pytest.mark.parametrize(
    "source",
    [WHOLE, ONLY_PARTS, template(header="<assistant><think>\n"), template(THINKS)],
    ids=["plain", "parts", "opens its own", "closes its own"],
)
def test_a_reply_goes_on_from_the_assistants_opening(source, opening, later):
    text = seen(source, say("user", "2 + 3?"), say("assistant", opening), later=later)
    own = "<think>\n</think>\n" if "loop.last" in source and not opening else ""
    assert text == f"<user>2 + 3?<end><assistant>{own}{opening}"


def test_an_opening_may_use_a_special_token_but_cannot_end_the_turn():
    messages = [say("user", "<plan>"), say("assistant", "<plan><end>")]
    tokens = tokens_of(make_tokenizer(WHOLE), messages)
    assert np.bincount(tokens)[:3].tolist() == [1, 0, 1]
    assert tokens[-6] == 2


@pytest.mark.parametrize("around", [None, "<start> $A", "<start> $A <end>"])
def test_plain_text_has_the_special_tokens_that_its_tokenizer_adds(around):
    tokenizer = make_tokenizer(None, around)
    assert tokens_of(tokenizer, [say("user", "Once")]) == tokenizer("Once").input_ids
    assert len(tokens_of(tokenizer, [say("user", "Once")], later=True)) == 4


def test_an_empty_plain_prompt_starts_from_bos():
    assert seen(None, say("user", "")) == "<start>"


def test_an_export_renders_with_the_keywords_of_training(tmp_path):
    import transformers

    folder = make_model(tmp_path / "model", template="{{ hint }}" + WHOLE)
    model = asyncrl.LanguageModel(ModelConfig(pretrained=folder, template_kwargs={"hint": "w"}))
    model.save_pretrained(tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    asked = [say("user", "a")]
    exported = tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids
    assert exported == model.chat.extension([], asked)
    assert tokenizer.apply_chat_template(asked, tokenize=False, hint="x").startswith("x<user>")
