"""A model hub on loopback, for the real Hugging Face client."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler

SMALL = {"config.json", "tokenizer.json", "generation_config.json", "1_Pooling/config.json"}
SHARDS = {"one.safetensors", "two.safetensors"}
INDEX = "model.safetensors.index.json"
GGUFS = {"m-Q4_K_M.gguf", "m-F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf"}
GGUFS |= {"m-UD-Q4_K_XL.gguf", "a/m-UD-Q4_K_M.gguf"}
SPLIT = {"big/m-Q8_0-00001-of-00002.gguf", "big/m-Q8_0-00002-of-00002.gguf"}
UNWANTED = {"pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "modeling.py"}
REPOS = {"team/model": SMALL | SHARDS | UNWANTED | {INDEX}, "team/gguf": GGUFS | SPLIT}
ADAPTER = {"adapter_config.json", "adapter_model.safetensors"}
REPOS["team/adapter"] = ADAPTER | {"adapter_model.bin", "optimizer.pt"}
REPOS["team/gated"] = SMALL
ENCODER = {"config.json", "tokenizer.json", "model.safetensors"}
REPOS["team/encoder"] = ENCODER | {".gitattributes"}
REPOS["team/embedder"] = ENCODER | {"modules.json", "1_Pooling/config.json"}
COMMIT = "a" * 40


def content(name):
    index = {"weight_map": {shard: shard for shard in sorted(SHARDS)}}
    return json.dumps(index if name == INDEX else {"name": name}).encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, owner, name, kind, revision, *file = path.split("/")
        repo, file = f"{owner}/{name}", "/".join(file)
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, content(file)
        # team/mine holds what a test puts in `files`, and may claim the `sizes` that it gives.
        files = self.server.files if repo == "team/mine" else None
        names = REPOS.get(repo) if files is None else files
        body = (files or {}).get(file, body)
        if self.server.down:
            status = 503
        elif refusal := self.server.refuse(self.path):
            status, headers = refusal
        elif repo == "team/gated" and self.headers["Authorization"] != "Bearer made-up":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif names is None:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif revision not in ("main", COMMIT):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif kind == "revision":
            listing = {"id": repo, "sha": COMMIT, "gated": self.server.gated}
            body = json.dumps(listing | {"siblings": list(map(self.describe, names))}).encode()
        elif file not in names:
            status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
        elif part := self.headers["Range"]:
            first, last = map(int, part.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        elif self.command == "GET":
            self.server.sent.append(file)
        self.send_response(status)
        headers |= {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": str(len(body))}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def describe(self, name):
        size = self.server.sizes.get(name) or len(self.server.files.get(name, content(name)))
        large = {"lfs": {"size": size, "sha256": "b" * 64, "pointerSize": 130}}
        return {"rfilename": name, "size": size} | (large if name in self.server.sizes else {})

    def log_message(self, *_):
        pass
