"""A sink of your own: every point, and then the totals, as lines of JSON.

To make it available by name, in `sinks=["jsonl"]` and `e2am sync --sink jsonl`, add this to your pyproject.toml:

    [project.entry-points."e2am_track.sinks"]
    jsonl = "custom_sink:JsonLinesSink"
"""

import json
from pathlib import Path

import e2am_track as e2am


class JsonLinesSink(e2am.Sink):
    name = "jsonl"

    def __init__(self, path="e2am.jsonl"):
        self.path = Path(path).absolute()

    def address(self):  # lets `e2am sync` make this sink again
        return {"path": str(self.path)}

    def write(self, points, summary):
        self.append({"run_id": summary.run_id, **point._asdict()} for point in points)

    def finish(self, document):
        self.append([document.summary.known()])

    def append(self, rows):
        with self.path.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    with e2am.monitor(project="custom-sink", sinks=[JsonLinesSink()], reports=False) as run:
        run.log({"checksum": sum(n * n for n in range(2_000_000)) % 97})
    print(Path("e2am.jsonl").read_text().splitlines()[0])
