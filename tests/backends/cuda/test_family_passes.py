"""Which families have a kernel for every call. The interpreter is too slow to run whole ones."""

import pytest

from tests.backends.cpu.support import backend_for
from tests.models.support import build
from tests.support.checkpoints import SIMILAR_FAMILIES, random_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    "family", [*SIMILAR_FAMILIES, "gpt_oss", "gemma4", "gemma4_moe", "ministral3"]
)
def test_only_attention_with_sinks_lacks_a_kernel(family, caplog):
    backend_for("cuda").record(build(random_checkpoint(family)).forward, 8, 8)
    lacking = [each.args[0] for each in caplog.records if "no CUDA kernel" in each.msg]
    assert lacking == (["paged_attention with sinks"] if family == "gpt_oss" else [])
