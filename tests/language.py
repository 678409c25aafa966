"""A language model of about a million weights, and envs for it."""

import asyncio
import threading

import gymnasium
import torch
from gymnasium.spaces import Text

KEYS, VALUES = "abcd", "wxyz"
SPECIAL = ["<end>", "<user>", "<assistant>", "<tool>", "<system>"]
# As some real ones do, it rewrites every reply but the last message.
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>"
    "{{ m.content | replace('a', '') if m.role == 'assistant' and m.content | length < 30 "
    "else m.content }}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
SIZES = {
    "hidden_size": 192,
    "intermediate_size": 576,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def make_model(folder, seed=0, template=TEMPLATE, kind="llama", **sizes):
    """`ab` is one token, so that a sampled `a`, `b` has another tokenisation."""
    import tokenizers
    import transformers

    words = [*SPECIAL, *KEYS, *VALUES, "ab", "?", *"<>en"]
    bpe = tokenizers.models.BPE({x: i for i, x in enumerate(words)}, [("a", "b")], unk_token="?")
    backend = tokenizers.Tokenizer(bpe)
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", extra_special_tokens=SPECIAL[1:]
    )
    tokenizer.chat_template = template
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(words),
        max_position_embeddings=256,
        initializer_range=0.05,
        attention_dropout=0.5,
        eos_token_id=0,
        bos_token_id=None,
        pad_token_id=None,
        **SIZES | sizes,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, top_k=2, top_p=0.5, repetition_penalty=2.0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Lookup(gymnasium.Env):
    """The first reply calls a tool with a key. The second must be what that key holds."""

    observation_space = action_space = Text(100)

    def __init__(self, padding=0):
        self.padding = padding

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.key = KEYS[self.np_random.integers(4)]
        self.table = dict(zip(KEYS, self.np_random.permutation(list(VALUES)), strict=True))
        self.called = False
        return self.key, {}

    def step(self, reply):
        if self.called:
            right = self.right_call and reply == self.table[self.key]
            return "", 0.75 * right, True, False, {"is_success": right}
        self.called, self.right_call = True, reply == self.key
        output = "?" * self.padding + self.table.get(reply, "?")
        return [{"role": "tool", "content": output}], 0.25 * self.right_call, False, False, {}


class Hangs(Lookup):
    """The first tool call of env 0 never returns."""

    hung = False

    def __init__(self, index):
        super().__init__()
        self.index = index

    def hangs(self):
        first, Hangs.hung = self.index == 0 and not Hangs.hung, Hangs.hung or self.index == 0
        return first

    def step(self, reply):
        if self.hangs():
            threading.Event().wait()
        return super().step(reply)


class AsyncHangs(Hangs):
    async def step(self, reply):
        if self.hangs():
            await asyncio.Event().wait()
        return Lookup.step(self, reply)


def shaken(model, seed):
    """As after some training."""
    generator = torch.Generator().manual_seed(seed)
    for weight in (x for x in model.parameters() if x.requires_grad):
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    return model


def naive_log_probs(network, tokens, temperature=1.0):
    every = (network(tokens).logits[:, :-1] / temperature).log_softmax(-1)
    return torch.nn.functional.pad(every.gather(2, tokens[:, 1:, None])[..., 0], (1, 0))
