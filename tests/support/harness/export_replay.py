"""Plays a run's held-out cases against its export. Flash is the environment, and has no part in prompting the model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

from transformers import AutoModelForCausalLM, AutoTokenizer

from flash.core.messages import Reply, tool_call

CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
AT_ONCE = 64


def scores_of(task, cases, answer_all):
    """Turn by turn, all together. `answer_all` takes pairs of messages and tools, and gives texts with their calls."""
    examples = {example.input: example for example in task.examples}
    sessions = [task.session(examples[case["input"]]) for case in cases]
    waiting = [(session, *session.start()) for session in sessions]
    while waiting:
        answers = answer_all([(messages, tools) for _, messages, tools in waiting])
        unfinished = []
        for (session, messages, tools), (text, calls) in zip(waiting, answers, strict=True):
            turn = {"role": "assistant", "content": text}
            if calls:
                turn["tool_calls"] = [tool_call(*call, f"call{number:05}") for number, call in enumerate(calls)]
            step = session.step(Reply(turn, text), [])
            if not step.done:
                unfinished.append((session, [*messages, turn, *step.messages], tools))
        waiting = unfinished
    scores = [task.score([session])[0].value for session in sessions]
    for session in sessions:
        session.close()
    return scores


def in_transformers(folder, device, most_tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)

    def answer_all(asked):
        conversations = [messages for messages, _ in asked]
        options = {"tools": asked[0][1], "add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(conversations, **options)
        output = model.generate(**inputs.to(device), max_new_tokens=most_tokens)
        texts = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [_with_calls_apart(text) for text in texts]

    return answer_all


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

    def answer_all(asked):
        with ThreadPoolExecutor(AT_ONCE) as threads:
            return list(threads.map(lambda one: answer(*one), asked))

    return answer_all


def _with_calls_apart(text):
    try:
        calls = [(call["name"], call["arguments"]) for call in map(json.loads, CALL.findall(text))]
    except (ValueError, KeyError, TypeError):
        return text, []
    return (CALL.sub("", text).strip() if calls else text), calls


def _as_openai_has_it(message):
    if message["role"] == "tool":
        return {"tool_call_id": "call00000", **message}
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [tool_call(one["name"], json.dumps(one["arguments"]), f"call{at:05}") for at, one in enumerate(functions)]
    return message | {"tool_calls": calls}
