"""Loopback stand-ins for the hosted services: W&B, and a Slack or Discord webhook."""

import email
import gzip
import json
import re
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Service:
    """Set `hangs` to accept requests and never answer them."""

    def __init__(self):
        service, self.hangs, self._closed = self, False, threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
                answer = None if service.hangs else service.answer(self.command, self.path, self.headers, body)
                if answer is None:
                    service._closed.wait()
                    return
                status, headers, content = answer
                with suppress(OSError):
                    self.send_response(status)
                    for name, value in (headers | {"Content-Length": len(content)}).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(content)

            do_GET = do_POST = do_PUT = handle_any

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.uri = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()


class Webhook(Service):
    """Gives the answers in `script` first. Each is a status, a (status, headers) pair, or "hang" after posting."""

    def __init__(self):
        super().__init__()
        self.secret = "s3cr3tT0kenOfTheHook"
        self.url = f"{self.uri}/hook/{self.secret}"
        self.script, self.requests, self.posted, self.images = [], [], [], []

    def answer(self, method, path, headers, body):
        self.requests.append((time.monotonic(), method, path, dict(headers)))
        step = self.script.pop(0) if self.script else 200
        if step in (200, "hang"):
            if headers["Content-Type"].startswith("multipart/"):
                form = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body)
                body, image = (part.get_payload(decode=True) for part in form.get_payload())
                self.images.append(image)
            self.posted.append(json.loads(body))
        return None if step == "hang" else (*step, b"") if isinstance(step, tuple) else (step, {}, b"ok")

    @property
    def texts(self):
        return [json.dumps(message, ensure_ascii=False) for message in self.posted]


class WandbService(Service):
    """As much of the service as the real client needs to write, resume and read runs, and to be a sweep's agent."""

    def __init__(self):
        super().__init__()
        self.runs, self.sweep_jobs, self.downloads, self.serves_files = {}, [], 0, True
        self.environment = {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": self.uri,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ENTITY": "team",
        }

    def answer(self, method, path, headers, body):
        result = {}
        if path.startswith("/graphql"):
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            result = {"data": getattr(self, f"_{operation}", lambda _: {})(request.get("variables") or {})}
        elif path.endswith("/file_stream"):
            self._stream(self.runs[path.split("/")[-2]], json.loads(body))
        elif path.startswith("/storage/"):
            run_id, name = path.removeprefix("/storage/").split("/", 1)
            if method == "GET":
                self.downloads += 1
                return (200, {}, self.runs[run_id]["files"][name]) if self.serves_files else None
            self.runs[run_id]["files"][name] = body
        return 200, {"Content-Type": "application/json"}, json.dumps(result).encode()

    def _stream(self, run, update):
        for name, chunk in (update.get("files") or {}).items():
            if name == "wandb-history.jsonl":
                run["history"][chunk["offset"] :] = map(json.loads, chunk["content"])
            elif name == "wandb-summary.json":
                run["summary"] = json.loads(chunk["content"][-1])
        if update.get("complete"):
            run["state"] = "failed" if update.get("exitcode") else "finished"

    def _node(self, run):
        return {
            "id": run["id"],
            "name": run["id"],
            "displayName": run["name"],
            "state": run["state"],
            "config": run["config"],
            "summaryMetrics": json.dumps(run["summary"]),
            "historyLineCount": len(run["history"]),
            "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
            "eventsTail": "[]",
            "logLineCount": 0,
            "eventsLineCount": 0,
            "wandbConfig": '{"t": 1}',
            "tags": [],
            "projectId": 1,
            "project": {"id": "1", "name": run["project"], "entity": {"id": "1", "name": "team"}},
        }

    def _Viewer(self, given):
        user = {"id": "1", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": user}

    _GetViewer = _GetDefaultEntity = _Viewer

    def _UpsertBucket(self, given):
        run_id = given.get("name") or given["id"]
        blank = {"id": run_id, "name": f"name-{run_id}", "config": "{}", "summary": {}, "history": [], "files": {}}
        run = self.runs.setdefault(run_id, blank | {"project": given.get("project"), "state": "running"})
        run["name"], run["config"] = given.get("displayName") or run["name"], given.get("config") or run["config"]
        if given.get("summaryMetrics"):
            run["summary"] = json.loads(given["summaryMetrics"])
        return {"upsertBucket": {"bucket": self._node(run), "inserted": True}}

    def _RunResumeStatus(self, given):
        run = self.runs.get(given["name"])
        return {"model": {"id": "1", "name": given["project"], "bucket": run and self._node(run)}}

    def _CreateRunFiles(self, given):
        files = [{"name": name, "uploadUrl": f"{self.uri}/storage/{given['run']}/{name}"} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def _Run(self, given):
        run = self.runs.get(given["name"])
        return {"project": {"run": run and self._node(run)}}

    def _Runs(self, given):
        edges = [{"node": self._node(run)} for run in self.runs.values() if run["project"] == given["project"]]
        page = {"edges": edges, "pageInfo": {"hasNextPage": False}}
        return {"project": {"runCount": len(edges), "runs": page} if edges else None}

    def _RunFiles(self, given):
        stored, folder = self.runs[given["name"]]["files"], f"{self.uri}/storage/{given['name']}"
        files = [{"name": n, "url": f"{folder}/{n}", "sizeBytes": len(stored.get(n, b""))} for n in given["fileNames"]]
        page = {"edges": [{"node": file} for file in files], "pageInfo": {"hasNextPage": False}}
        return {"project": {"run": {"fileCount": len(files), "files": page}}}

    def _CreateAgent(self, given):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def _Heartbeat(self, given):
        jobs = [{"type": "run", **self.sweep_jobs.pop(0)}] if self.sweep_jobs else []
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(jobs)}}

    _AgentHeartbeat = _Heartbeat
