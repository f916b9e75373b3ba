"""Replicas are added and drained over HTTP while a stream runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import random_checkpoint
from tests.support.server import Server, wait_until
from tests.support.traffic import COMPLETIONS, post, refusal

SCALE = "/scale_elastic_ep"


@pytest.mark.wide
def test_scaling_up_and_down():
    request = {"prompt": [5], "seed": 1, "max_tokens": 50, "return_token_ids": True}
    flags = ("--skip-tokenizer-init", "--kv-cache-memory-bytes", "16M")
    with Server(random_checkpoint("llama"), *flags) as server, ThreadPoolExecutor(1) as pool:

        def is_scaling():
            return post(server, "/is_scaling_elastic_ep")["is_scaling_elastic_ep"]

        def replicas():
            return server.http.get("/page/status").json()["replicas"]

        alone = post(server, COMPLETIONS, **request)["choices"]
        assert not is_scaling()
        growing = pool.submit(post, server, SCALE, new_data_parallel_size=2)
        wait_until(is_scaling)
        assert post(server, COMPLETIONS, **request)["choices"] == alone
        assert "2" in growing.result()["message"]
        assert (replicas(), is_scaling()) == (2, False)

        post(server, SCALE, new_data_parallel_size=1, drain_timeout=5)
        assert replicas() == 1 and post(server, COMPLETIONS, **request)["choices"] == alone
        for size in (0, "many", 10**30):
            error = refusal(server.http.post(SCALE, json={"new_data_parallel_size": size}))
            assert error["param"] == "new_data_parallel_size"
