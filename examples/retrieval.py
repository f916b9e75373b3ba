"""Answers a question from a few notes, with four models on one port. It needs `pip install openai`.

selfright serve --config examples/retrieval.yaml
python examples/retrieval.py [URL] [SPOKEN_QUESTION.wav]
"""

import sys
from pathlib import Path

import numpy as np
from openai import OpenAI

NOTES = [
    "The harbour office opens at eight and closes at five.",
    "A lifeboat rights itself because its cabin is sealed and its engines sit low in the hull.",
    "High tide at Dover comes about fifty minutes later each day.",
    "The lifeboat's crew trains every Tuesday evening.",
    "Red buoys mark the port side of the channel.",
    "Diesel is sold at the north pier.",
]


def hear(client, recording):
    return client.audio.transcriptions.create(model="speech", file=recording, temperature=0).text


def embed(client, texts):
    reply = client.embeddings.create(model="embed", input=texts)
    return np.array([item.embedding for item in reply.data])


def rerank(client, question, notes):
    body = {"model": "rerank", "query": question, "documents": notes}
    return client.post("/rerank", body=body, cast_to=object)["results"]


def answer(client, question, note):
    messages = [{"role": "user", "content": f"{note}\n\nAnswer from the above: {question}"}]
    reply = client.chat.completions.create(
        model="chat", messages=messages, temperature=0, max_tokens=40
    )
    return reply.choices[0].message.content


def main(url="http://localhost:8000", recording=None):
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    question = hear(client, Path(recording)) if recording else "Why does a lifeboat right itself?"
    vectors = embed(client, [question, *NOTES])
    nearest = [NOTES[index] for index in np.argsort(-vectors[1:] @ vectors[0])[:3]]
    best = nearest[rerank(client, question, nearest)[0]["index"]]
    print(f"Question: {question}\nNote: {best}\nAnswer: {answer(client, question, best)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
