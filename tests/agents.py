"""A tiny language model that can spell any text, and an address that is served outside a run."""

import asyncio
import contextlib
import string
from types import SimpleNamespace

import openai
import torch

import asyncrl
from asyncrl.actors.endpoint.address import Address, CallLog
from asyncrl.actors.endpoint.calls import add_calls
from asyncrl.actors.endpoint.server import Server
from asyncrl.models.completer import Completer
from asyncrl.models.config import ModelConfig
from asyncrl.replay.conversations import Conversation
from tests.language import SPECIAL

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}CALLS<end>{% endfor %}"
HEADER = "{% if add_generation_prompt %}<assistant>{% endif %}"
LISTS = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"


def with_calls(form):
    calls = "{% for call in m.tool_calls or [] %}" + form + "{% endfor %}"
    return LISTS + TURNS.replace("CALLS", calls) + HEADER


NO_TOOLS = TURNS.replace("CALLS", "") + HEADER
TAGGED = with_calls("<tool_call>{{ call.function | tojson }}</tool_call>")
BRACKETS = with_calls("(({{ call.function.name }} {{ call.function.arguments | tojson }}))")
READS_BRACKETS = {
    "start_anchor": "<assistant>",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\(\((?P<name>\w+) ",
            "close": "))",
            "repeats": True,
            "content": "json",
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
        "content": {"close": "<end>", "content": "text"},
    },
}
KEY = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
FIND = {"type": "function", "function": {"name": "find", "parameters": KEY}}
CALL = '<tool_call>{"name":"find","arguments":{"key":"a"}}</tool_call>'


def make_speller(
    folder, template=TAGGED, response_template=None, words=string.printable, kind="llama"
):
    """`ab` is one token, so that a sampled `a`, `b` has another tokenisation."""
    import tokenizers
    import transformers

    vocabulary = {x: i for i, x in enumerate(dict.fromkeys([*SPECIAL, *words, *"ab?", "ab"]))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")], unk_token="?"))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", extra_special_tokens=SPECIAL[1:]
    )
    tokenizer.chat_template, tokenizer.response_template = template, response_template
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=600,
        initializer_range=0.1,
        eos_token_id=0,
        bos_token_id=None,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Scripted(Completer):
    """It says what it is told to, a letter at a time, and then ends its turn."""

    def __init__(self, folder, replies):
        model = asyncrl.LanguageModel(ModelConfig(pretrained=folder, lora_rank=0))
        self._model, self._most_tokens, self._most_reply = model, 600, 200
        self.replies, self.prompts, self.gate = list(replies), [], asyncio.Event()
        self.gate.set()
        self.held, self.dropped = asyncio.Event(), asyncio.Event()
        """These are set when a reply comes to the gate, and when it is cancelled there."""
        self.decode = model.tokenizer.decode

    async def go_on(self, query, prompt, draft):
        if not draft.tokens:
            self.prompts.append(self.decode(prompt))
            self._left = [*self._model.tokenizer.convert_tokens_to_ids([*self.replies.pop(0)]), 0]
        else:
            await self._pass_gate()
        return await super().go_on(query, prompt, draft)

    async def _pass_gate(self):
        self.held.set()
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.dropped.set()
            raise

    async def _sample(self, prompt, most):
        tokens, self._left = self._left[:most], self._left[most:]
        return SimpleNamespace(tokens=tokens, log_probs=[-0.5] * len(tokens))


class Served:
    """An address with a scripted model behind it, and a client for it."""

    def __init__(self, model, address, log, url):
        self.model, self.address, self.log, self.url = model, address, log, url
        self.client = openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0)

    async def ask(self, messages="q", **parameters):
        if isinstance(messages, str):
            messages = [say("user", messages)]
        create = self.client.chat.completions.create
        return await create(model="any", messages=messages, **parameters)

    def sequences(self):
        """Each sequence as text, with the tokens that are trained on between « and »."""
        add_calls(played := Conversation(), self.log.calls)
        pieces = [
            f"«{self.model.decode([x])}»" if turn >= 0 else self.model.decode([x])
            for x, turn in zip(played.tokens, played.turn, strict=True)
        ]
        spans = zip([0, *played.starts], [*played.starts, len(pieces)], strict=True)
        return ["".join(pieces[a:b]).replace("»«", "") for a, b in spans]


@contextlib.asynccontextmanager
async def served(folder, *replies):
    model, log = Scripted(folder, replies), CallLog(most=10)
    address = Address(model, log, contextlib.nullcontext)
    with contextlib.closing(Server("tiny", temperature=0.7)) as server:
        with server.serving(address) as url:
            each = Served(model, address, log, url)
            async with each.client:
                yield each
        address.close()


def say(role, content):
    return {"role": role, "content": content}
