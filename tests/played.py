"""Plays a run's held-out cases against its export. Flash is the environment, and has no part in prompting the model."""

import json
import re
from statistics import fmean

from transformers import AutoModelForCausalLM, AutoTokenizer

from flash.core.messages import Reply, tool_call

CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def mean_score(task, cases, answer):
    """`answer(messages, tools)` gives the model's text, and its calls as pairs of name and arguments."""
    examples = {example.input: example for example in task.examples}
    scores = []
    for case in cases:
        session = task.session(examples[case["input"]])
        messages, tools = session.start()
        is_done = False
        while not is_done:
            text, calls = answer(messages, tools)
            turn = {"role": "assistant", "content": text}
            if calls:
                turn["tool_calls"] = [tool_call(*call, f"call{number:05}") for number, call in enumerate(calls)]
            step = session.step(Reply(turn, text), [])
            messages = [*messages, turn, *step.messages]
            is_done = step.done
        scores.append(task.score([session])[0].value)
        session.close()
    return fmean(scores)


def in_transformers(folder, device, most_tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto" if device == "cuda" else "float32").to(device)

    def answer(messages, tools):
        inputs = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs.to(device), max_new_tokens=most_tokens)
        text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        try:
            calls = [(call["name"], call["arguments"]) for call in map(json.loads, CALL.findall(text))]
        except (ValueError, KeyError, TypeError):
            return text, []
        return (CALL.sub("", text).strip() if calls else text), calls

    return answer


def through_openai(client, model, most_tokens, prompts):
    """Each request's messages, tools and prompt tokens are added to `prompts`."""

    def answer(messages, tools):
        completion = client.chat.completions.create(
            model=model,
            messages=[_as_openai_has_it(message) for message in messages],
            tools=tools,
            max_tokens=most_tokens,
            extra_body={"return_token_ids": True},
        )
        prompts.append((messages, tools, completion.prompt_token_ids))
        message = completion.choices[0].message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        return message.content or "", calls

    return answer


def _as_openai_has_it(message):
    if message["role"] == "tool":
        return {"tool_call_id": "call00000", **message}
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [tool_call(one["name"], json.dumps(one["arguments"]), f"call{at:05}") for at, one in enumerate(functions)]
    return message | {"tool_calls": calls}
