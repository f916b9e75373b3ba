"""The table in docs/vllm-fields.md, and a check that it lists all that vLLM's source declares.

python -m tests.server.vllm_names FOLDER_OF_VLLMS_SOURCE
"""

import ast
import re
import sys
from pathlib import Path

TABLE = Path(__file__).parents[2] / "docs" / "vllm-fields.md"
CLASSES = {
    "/v1/completions": "CompletionRequest",
    "/v1/chat/completions": "ChatCompletionRequest",
    "/v1/chat/completions/batch": "BatchChatCompletionRequest",
    "/v1/responses": "ResponsesRequest",
    "/v1/messages": "AnthropicMessagesRequest",
    "/inference/v1/generate": "GenerateRequest",
    "/tokenize": "TokenizeCompletionRequest TokenizeChatRequest",
    "/v1/embeddings": "EmbeddingCompletionRequest EmbeddingChatRequest TokenEmbeddingRequest",
    "/pooling": "PoolingCompletionRequest PoolingChatRequest IOProcessorRequest",
    "/classify": "ClassificationCompletionRequest ClassificationChatRequest",
    "/score": "ScoreDataRequest ScoreQueriesDocumentsRequest ScoreQueriesItemsRequest "
    "ScoreTextRequest",
    "/rerank": "RerankRequest",
    "/v2/embed": "CohereEmbedRequest",
    "SamplingParams": "SamplingParams",
    "BeamSearchParams": "BeamSearchParams",
    "PoolingParams": "PoolingParams",
}
_FLAG = re.compile(r'add_argument\(\s*"--([\w-]+)"')


def listed():
    """{(where, name): treatment}, with a flag's name as in Python."""
    rows = re.findall(r"^\| `?([\w/]+)`? \| ([\w ]+) \| (`.*) \|$", TABLE.read_text(), re.MULTILINE)
    return {
        (where, name.lstrip("-").replace("-", "_")): treatment
        for where, treatment, names in rows
        for name in re.findall("`(.+?)`", names)
    }


def declared(source):
    """The same keys, read from vLLM's source without running any of it."""
    package = Path(source) / "vllm"
    flag_files = [package / "engine/arg_utils.py", package / "entrypoints/common/cli_args.py"]
    files = [*package.glob("entrypoints/**/protocol.py"), *package.glob("*_params.py"), *flag_files]
    classes = {
        node.name: node
        for file in files
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef)
    }

    def fields(name):
        if (node := classes.get(name)) is None:
            return set()
        own = {
            line.target.id
            for line in node.body
            if isinstance(line, ast.AnnAssign) and "ClassVar" not in ast.unparse(line.annotation)
        }
        public = {field for field in own if not field.startswith("_")}
        return public.union(*(fields(ast.unparse(base)) for base in node.bases))

    found = {
        (where, field)
        for where, names in (CLASSES | {"Flags": "AsyncEngineArgs FrontendArgs"}).items()
        for name in names.split()
        for field in fields(name)
    }
    flags = (flag for file in flag_files for flag in _FLAG.findall(file.read_text()))
    return found | {("Flags", flag.replace("-", "_")) for flag in flags}


if __name__ == "__main__":
    ours, theirs = set(listed()), declared(sys.argv[1])
    for title, names in (("Not listed", theirs - ours), ("Not vLLM's", ours - theirs)):
        print(f"{title}: {sorted(names) or 'none'}")
    print(f"{len(ours & theirs)} of vLLM's {len(theirs)} names are listed.")
    sys.exit(ours != theirs)
