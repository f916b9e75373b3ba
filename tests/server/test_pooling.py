"""The pooling routes, on real models. Their numbers are checked with the models themselves."""

import base64
import json
import shutil

import numpy as np
import openai
import pytest

from selfright.weights.hub.resolution import resolve
from tests.support.server import Server
from tests.support.traffic import CHAT, COMPLETIONS, HELLO, post, refusal

EMBED = "/v1/embeddings"
QUERY = "How does a lifeboat come back upright?"
TITLED = {"title": "Cork", "text": "It floats."}
DOCUMENTS = [
    "Bananas are rich in potassium.",
    "A self-righting lifeboat has a heavy keel and a buoyant cabin, so it rolls back upright.",
    "The harbour is full of fishing boats.",
]


def vectors(server, **body):
    return np.array([entry["embedding"] for entry in post(server, EMBED, **body)["data"]], "f4")


@pytest.mark.parametrize("name", ["activation", "softmax"])
def test_dropped_names_of_use_activation_are_refused(embedder, name):
    for value in (True, False):
        error = refusal(embedder.http.post(EMBED, json={"input": "a", name: value}))
        assert error["param"] == name and "use use_activation" in error["message"]


def test_a_bad_document_is_named_by_its_own_index(embedder):
    body = {"query": QUERY, "documents": [*DOCUMENTS, ""]}
    assert refusal(embedder.http.post("/rerank", json=body))["message"].startswith(
        "At document 3: "
    )


def test_embeddings_are_the_same_in_every_form(embedder, spec):
    reply = post(embedder, EMBED, input=DOCUMENTS)
    spec.validate(reply, "CreateEmbeddingResponse")
    batch = vectors(embedder, input=DOCUMENTS)
    assert batch.shape == (3, 384) and np.allclose(np.linalg.norm(batch, axis=1), 1, atol=1e-5)
    assert np.array_equal(vectors(embedder, input=DOCUMENTS[2]), batch[2:])

    ids = [post(embedder, "/tokenize", prompt=text)["tokens"] for text in DOCUMENTS]
    assert np.array_equal(vectors(embedder, input=ids), batch)
    assert reply["usage"] == dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))

    with embedder.openai() as client:  # which asks for base64
        from_sdk = client.embeddings.create(model=embedder.model, input=DOCUMENTS).data
    assert np.array_equal(np.array([entry.embedding for entry in from_sdk], "f4"), batch)
    narrow = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    [entry] = post(embedder, EMBED, input=DOCUMENTS[0], **narrow)["data"]
    assert base64.b64decode(entry["embedding"]) == batch[0].astype(">f2").tobytes()

    pooled = post(embedder, "/pooling", input=DOCUMENTS, task="embed")["data"]
    assert [entry["data"] for entry in pooled] == [entry["embedding"] for entry in reply["data"]]
    assert post(embedder, "/invocations", input=DOCUMENTS)["data"] == reply["data"]
    [by_token] = post(embedder, "/pooling", input=DOCUMENTS[0], task="token_embed")["data"]
    assert np.shape(by_token["data"]) == (len(ids[0]), 384)


def test_normalising_and_truncation_can_be_chosen(embedder):
    [raw] = vectors(embedder, input=QUERY, normalize=False)
    length = np.linalg.norm(raw)
    assert abs(length - 1) > 0.1 and np.allclose(raw / length, vectors(embedder, input=QUERY)[0])

    long = "sea " * 600
    error = refusal(embedder.http.post(EMBED, json={"input": long}))
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")
    for keep, tokens in ((12, 12), (-1, 256)):
        reply = post(embedder, EMBED, input=long, truncate_prompt_tokens=keep)
        assert reply["usage"]["prompt_tokens"] == tokens


@pytest.mark.wide
def test_a_decoder_embeds_conversations_and_keeps_some_dimensions(tiny_model):
    flags = ("--runner", "pooling", "--hf-overrides", '{"is_matryoshka": true}')
    with Server(tiny_model, *flags, "--kv-cache-memory-bytes", "16M") as server:
        ids = post(server, "/tokenize", messages=HELLO, add_generation_prompt=False)["tokens"]
        [whole] = vectors(server, messages=HELLO)
        assert np.array_equal(vectors(server, input=ids)[0], whole)
        letters = [post(server, "/tokenize", prompt=letter)["tokens"][0] for letter in " the" * 9]
        error = refusal(server.http.post(EMBED, json={"input": [ids, letters]}))
        assert "would not make of any text" in error["message"]
        assert len(vectors(server, input=letters, add_special_tokens=False)) == 1
        [short] = vectors(server, messages=HELLO, dimensions=16)
        assert np.allclose(short, whole[:16] / np.linalg.norm(whole[:16]), atol=1e-6)


@pytest.mark.parametrize("ids", [[9906, 100257], [9906, 1917]], ids=["out of range", "in range"])
def test_another_tokenizers_ids_get_langchains_remedy(embedder, ids):
    with embedder.openai() as client, pytest.raises(openai.BadRequestError) as caught:
        client.embeddings.create(model=embedder.model, input=[[101, 102], ids])
    assert "check_embedding_ctx_length=False" in caught.value.body["message"]


def test_ids_with_no_start_token_are_pooled_if_that_is_meant(embedder):
    ids = post(embedder, "/tokenize", prompt=QUERY, add_special_tokens=False)["tokens"]
    bare = vectors(embedder, input=QUERY, add_special_tokens=False)
    assert np.array_equal(vectors(embedder, input=ids, add_special_tokens=False), bare)


def test_a_request_picks_a_prompt(tmp_path):
    source = resolve("sentence-transformers/all-MiniLM-L6-v2")
    folder = shutil.copytree(source, tmp_path / "model")
    settings = {"prompts": {"query": "find: ", "plain": ""}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    with Server(folder) as server:
        expected = vectors(server, input=f"find: {QUERY}", prompt_name="plain")
        for fields in ({}, {"prompt_name": "query"}, {"input_type": "search_query"}):
            assert np.array_equal(vectors(server, input=QUERY, **fields), expected)
        assert not np.array_equal(vectors(server, input=QUERY, input_type="document"), expected)
        for body in ({"input": "a", "input_type": "x"}, {"input": [101], "input_type": "query"}):
            assert refusal(server.http.post(EMBED, json=body))["param"] == "input_type"
        own = {"input": "a", "prompt": "find: "}
        assert refusal(server.http.post(EMBED, json=own))["param"] == "prompt"


@pytest.mark.parametrize("model", ["embedder", "reranker"])
def test_scoring_and_reranking(model, request):
    server = request.getfixturevalue(model)
    scored = post(server, "/score", text_1=QUERY, text_2=DOCUMENTS)["data"]
    scores = [entry["score"] for entry in scored]
    assert np.argmax(scores) == 1
    assert post(server, "/score", queries=[QUERY] * 3, documents=DOCUMENTS)["data"] == scored

    for path in ("/rerank", "/v1/rerank", "/v2/rerank", "/invocations"):
        results = post(server, path, query=QUERY, documents=DOCUMENTS)["results"]
        assert [r["relevance_score"] for r in results] == sorted(scores, reverse=True)
        assert all(r["document"]["text"] == DOCUMENTS[r["index"]] for r in results)
    wrapped = [{"text": text, "id": "a label"} for text in DOCUMENTS]
    best = post(server, "/rerank", query=QUERY, documents=wrapped, top_n=1, return_documents=False)
    assert best["results"] == [{"index": 1, "relevance_score": scores[1]}]


def test_classification(reranker):
    def classified(activate):
        return post(reranker, "/classify", input=DOCUMENTS, use_activation=activate)["data"]

    for index, (logit, probability) in enumerate(
        zip(classified(False), classified(True), strict=True)
    ):
        assert (logit["index"], logit["label"], logit["num_classes"]) == (index, "LABEL_0", 1)
        assert probability["probs"] == pytest.approx(
            1 / (1 + np.exp(-np.array(logit["probs"]))), rel=1e-4
        )


def test_bad_requests_and_the_wrong_kind_of_model(embedder, reranker, tiny):
    for server, path, body, words in [
        (embedder, EMBED, {}, "input"),
        (embedder, EMBED, {"input": ["ok", ""]}, "empty"),
        (embedder, EMBED, {"input": []}, "empty"),
        (embedder, EMBED, {"input": ["a"] * 2049}, "--max-prompts"),
        (embedder, EMBED, {"input": "a", "dimensions": 100_000}, "dimensions"),
        (embedder, "/classify", {"input": "a"}, "classify"),
        (embedder, CHAT, {"messages": HELLO}, "generate"),
        (embedder, COMPLETIONS, {"prompt": "a"}, "generate"),
        (reranker, EMBED, {"input": "a"}, "embed"),
        (reranker, "/score", {"text_1": ["a", "b"], "text_2": DOCUMENTS}, "2 queries"),
        (reranker, "/score", {"text_1": "a"}, "documents"),
        (reranker, "/rerank", {"query": "a", "documents": []}, "0 documents"),
        (reranker, "/rerank", {"query": "a", "documents": ["b", TITLED]}, "documents[1].title"),
        (reranker, "/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["c"]}, "rank_f"),
        (reranker, "/rerank", {"query": "a", "documents": ["b"], "top_k": 1}, "use top_n"),
        (embedder, EMBED, {"input": "a", "task": "retrieval.query"}, "input_type"),
        (embedder, EMBED, {"input": "a", "output_dimension": 64}, "use dimensions"),
        (embedder, EMBED, {"input": "a", "output_dtype": "int8"}, "embed_dtype"),
        (tiny, EMBED, {"input": "a"}, "--runner pooling"),
        (tiny, "/rerank", {"query": "a", "documents": ["b"]}, "--runner pooling"),
    ]:
        assert words in refusal(server.http.post(path, json=body))["message"], (path, body)


def test_max_tokens_per_doc_scores_a_documents_first_tokens(reranker):
    first, long = "a heavy keel rolls it back upright again", " and so on forever" * 200
    assert post(reranker, "/tokenize", prompt=first, add_special_tokens=False)["count"] == 8
    [expected] = post(reranker, "/rerank", query=QUERY, documents=[first])["results"]
    reply = post(reranker, "/rerank", query=QUERY, documents=[first + long], max_tokens_per_doc=8)
    assert reply["results"][0]["relevance_score"] == expected["relevance_score"]
    assert reply["results"][0]["document"]["text"] == first + long
    error = refusal(
        reranker.http.post(
            "/rerank", json={"query": "a", "documents": "b", "max_tokens_per_doc": -5}
        )
    )
    assert error["param"] == "max_tokens_per_doc"


def test_truncation_keeps_either_end_between_the_special_tokens(embedder):
    text = "one two three four five"
    for side, kept in (("right", "one two"), ("left", "four five")):
        cut = vectors(embedder, input=text, truncate_prompt_tokens=4, truncation_side=side)
        assert np.array_equal(cut, vectors(embedder, input=kept))


def test_late_chunks_are_means_of_the_whole_texts_tokens(embedder):
    text = "Cork floats. Lead sinks."
    raw = {"input": text, "task": "token_embed", "use_activation": False}
    tokens = np.array(post(embedder, "/pooling", **raw)["data"][0]["data"])
    [entry] = post(embedder, EMBED, input=text, late_chunking_params={"chunk_size": 7})["data"]
    means = np.array([tokens[:7].mean(axis=0), tokens[7:].mean(axis=0)])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    assert np.allclose(entry["embedding"], expected, atol=1e-6)
    assert entry["late_chunking"]["chunks"] == [
        {"token_range": [0, 7], "char_range": [0, len(text)]},
        {"token_range": [7, 8], "char_range": None},
    ]
    for unfit in (
        {"input": [101, 102]},
        {"truncate_prompt_tokens": 3},
        {"encoding_format": "base64"},
    ):
        body = {"input": text, "late_chunking_params": {"chunk_size": 7}} | unfit
        refusal(embedder.http.post(EMBED, json=body))


def test_vectors_as_bytes(embedder):
    response = embedder.http.post(EMBED, json={"input": DOCUMENTS, "encoding_format": "bytes"})
    items = json.loads(response.headers["metadata"])["data"]
    read = [np.frombuffer(response.content[i["start"] : i["end"]], "<f4") for i in items]
    assert np.array_equal(read, vectors(embedder, input=DOCUMENTS))
    assert items[0]["shape"] == [384]


def test_conversations_may_be_given_as_input_and_in_batches(embedder):
    template = {"chat_template": "{{ messages[0].content }}", "add_special_tokens": True}
    chats = [[{"role": "user", "content": text}] for text in DOCUMENTS]
    plain = vectors(embedder, input=DOCUMENTS)
    for field in ("input", "messages"):
        assert np.array_equal(vectors(embedder, **{field: chats}, **template), plain)
        assert np.array_equal(vectors(embedder, **{field: chats[0]}, **template), plain[:1])
        refusal(embedder.http.post(EMBED, json={field: [chats[0], *chats[1]], **template}))


def test_coheres_route(embedder):
    kinds = ["float", "base64", "binary", "ubinary"]
    reply = post(
        embedder, "/v2/embed", texts=DOCUMENTS, embedding_types=kinds, input_type="clustering"
    )
    found, expected = reply["embeddings"], vectors(embedder, input=DOCUMENTS)
    assert np.array_equal(np.array(found["float"], "f4"), expected)
    assert base64.b64decode(found["base64"][1]) == expected[1].tobytes()
    assert np.array_equal(np.unpackbits(np.array(found["ubinary"], "u1"), axis=1), expected >= 0)
    assert np.array_equal(np.array(found["binary"]) + 128, found["ubinary"])
    long = {"texts": ["word " * 600]}
    assert post(embedder, "/v2/embed", **long)["meta"]["billed_units"]["input_tokens"] == 256
    assert (
        refusal(embedder.http.post("/v2/embed", json=long | {"truncate": "NONE"}))["param"]
        == "texts"
    )
    short = {"texts": DOCUMENTS, "truncate": "NONE", "max_tokens": 4}
    assert refusal(embedder.http.post("/v2/embed", json=short))["param"] == "max_tokens"
