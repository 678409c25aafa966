"""An agent that answers customers' questions with a tool. It knows only OpenAI's client.

train_agent.py trains it as it is.
"""

import json

from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"parcel": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "track", "parameters": PARAMETERS}}]
CALL = {"name": "track", "arguments": '{"parcel": 52}'}
OPENING = [
    {"role": "system", "content": "Track the parcel, then answer."},
    {"role": "user", "content": "Where is parcel 52?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "Berlin"},
    {"role": "assistant", "content": "In Berlin."},
]
MOST_TURNS = 2


def answer(question: str, cities: dict[int, str], base_url: str) -> str:
    messages = [*OPENING, {"role": "user", "content": question}]
    with OpenAI(base_url=base_url, api_key="unused") as client:
        for _ in range(MOST_TURNS):
            response = client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
            messages.append(reply := response.choices[0].message)
            if not reply.tool_calls:
                return reply.content
            for call in reply.tool_calls:
                parcel = json.loads(call.function.arguments).get("parcel")
                found = cities.get(parcel, "unknown") if isinstance(parcel, int) else "unknown"
                messages.append({"role": "tool", "tool_call_id": call.id, "content": found})
    return "I could not find out."
