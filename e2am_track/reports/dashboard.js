// Stored text enters the page only as text nodes, and Plotly only through `plain`.
"use strict";
const byId = (id) => document.getElementById(id);
const { runs, palette, caveats } = JSON.parse(byId("data").textContent);
const COLUMNS = {
  name: "Run", metric: "Metric", quality: "Best", energy: "Energy", carbon: "CO₂e", perSample: "Per sample",
  time: "Time", measured: "Measured", started: "Started (UTC)", status: "Status",
};
const WORDS = new Set(["name", "metric", "started", "status"]);
const ENERGY = [[3.6e-3, "µWh"], [3.6, "mWh"], [3600, "Wh"], [3.6e6, "kWh"], [3.6e9, "MWh"]];
const TIME = [[1, "s"], [60, "min"], [3600, "h"], [86400, "days"]];
const PAGE_ROWS = 50;
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]] };
const view = { sortBy: null, descending: false, rows: PAGE_ROWS, ticked: new Set() };
for (const run of runs) run.words = [run.name[1], run.status[1], ...run.about].join("\n").toLowerCase();

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

// Plotly reads its labels as a kind of HTML.
const plain = (text, length = 60) =>
  (text.length > length ? `${text.slice(0, length - 1)}…` : text).replace(/[&<>]/g, (mark) => `&#${mark.charCodeAt(0)};`);

function unitFor(units, values) {
  const largest = values.reduce((a, b) => Math.max(a, b), 0);
  return units.findLast(([size]) => largest >= 1.5 * size) ?? units[0];
}

function offer(select, names) {
  const counts = new Map();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  const ranked = [...counts].sort((a, b) => b[1] - a[1]);
  select.replaceChildren(...ranked.map(([name, count]) => new Option(`${name || "no metric"} (${count})`, name)));
}

const inProject = () => runs.filter((run) => run.project === byId("project").value);
const charted = (run) => (run.metric[0] ?? "") === byId("metric").value;
const inGroup = () => inProject().filter(charted);

function matching() {
  const terms = byId("filter").value.toLowerCase().split(/\s+/);
  // `lr=0.1` must not find lr=0.125.
  const has = (run, term) => (/^[^=]+=./.test(term) ? run.words.split("\n").includes(term) : run.words.includes(term));
  return inProject().filter((run) => (run.front || !byId("front").checked) && terms.every((term) => has(run, term)));
}

function qualityTitle() {
  const [run] = inGroup();
  return plain(run.metric[0] ?? "", 30) + (run.percent ? " (%)" : run.lowerIsBetter ? " (lower is better)" : "");
}

function plot(id, traces, xTitle, yTitle, whenEmpty, xType = "linear") {
  const axis = (text) => ({ title: { text, standoff: 10 }, gridcolor: "#e9ecee", zeroline: false, automargin: true });
  const empty = traces.every((trace) => !trace.x.length);
  const layout = {
    xaxis: { ...axis(xTitle), type: xType, rangemode: "tozero", visible: !empty },
    yaxis: { ...axis(yTitle), visible: !empty, rangemode: yTitle === "Power (W)" ? "tozero" : "normal" },
    annotations: empty ? [{ text: whenEmpty, showarrow: false, xref: "paper", yref: "paper" }] : [],
    margin: { l: 56, r: 12, t: 24, b: 48 }, font: { family: "system-ui, sans-serif", color: "#1c2328" },
    showlegend: !empty, legend: { orientation: "h", y: -0.2, yanchor: "top" }, hovermode: "closest",
  };
  return Plotly.react(id, traces, layout, CONFIG);
}

function drawScatter(shown) {
  const known = shown.filter((run) => charted(run) && run.energy[0] !== null && run.quality[0] !== null);
  known.sort((a, b) => a.energy[0] - b.energy[0]);
  const [size, unit] = unitFor(ENERGY, known.map((run) => run.energy[0]));
  const trace = (name, own, style) => ({
    name, runs: own, x: own.map((run) => run.energy[0] / size), y: own.map((run) => run.quality[0]), hoverinfo: "text",
    text: own.map((run) => `${plain(run.name[1])}<br>${run.quality[1]}, ${run.energy[1]}`), mode: "markers", ...style,
  });
  const traces = [
    trace("Other runs", known.filter((run) => !run.front), { marker: { color: palette[0], size: 7, opacity: 0.5 } }),
    trace("Pareto front", known.filter((run) => run.front), {
      mode: "lines+markers", line: { shape: "hv", width: 1.5, color: palette[1] }, marker: { size: 10, symbol: "diamond" },
    }),
  ];
  const wide = known[0]?.energy[0] > 0 && known.at(-1).energy[0] > 100 * known[0].energy[0];
  const title = `Energy (${unit}${wide ? ", log scale" : ""})`;
  return plot("scatter", traces, title, qualityTitle(), "No run here has both quality and energy.", wide ? "log" : "linear");
}

function drawCurves() {
  const kind = byId("curve").value;
  const ticked = [...view.ticked].filter((run) => run.curves[kind].length && (kind !== "quality" || charted(run)));
  const ends = (part) => ticked.map((run) => run.curves[kind].at(-1)[part]);
  const [xSize, xUnit] = unitFor(kind === "quality" ? ENERGY : TIME, ends(0));
  const [ySize, yUnit] = kind === "energy" ? unitFor(ENERGY, ends(1)) : [1, "W"];
  const traces = ticked.map((run, index) => ({
    name: plain(run.name[1], 28), mode: run.curves[kind].length > 30 ? "lines" : "lines+markers",
    x: run.curves[kind].map(([x]) => x / xSize), y: run.curves[kind].map(([, y]) => y / ySize), marker: { size: 5 },
    line: { color: palette[index % palette.length], width: 2, dash: index < palette.length ? "solid" : "dot" },
  }));
  const yTitle = { quality: qualityTitle(), power: "Power (W)", energy: `Energy (${yUnit})` }[kind];
  plot("curves", traces, `${kind === "quality" ? "Energy used" : "Time"} (${xUnit})`, yTitle, "Tick runs in the table below.");
}

function toggle(run) {
  if (run.curves && !view.ticked.delete(run)) view.ticked.add(run);
  drawCurves();
}

function drawTable() {
  const shown = matching(), key = view.sortBy;
  shown.sort((a, b) => charted(b) - charted(a));
  if (key) {
    shown.sort(({ [key]: [a] }, { [key]: [b] }) => {
      if (a === null || b === null) return (a === null) - (b === null); // unknown goes last either way
      return (WORDS.has(key) ? a.localeCompare(b, "en", { numeric: true }) : a - b) * (view.descending ? -1 : 1);
    });
  }
  const cell = (kind, name, content) => element(kind, { className: WORDS.has(name) ? "" : "figure" }, content);
  const heads = Object.entries(COLUMNS).map(([name, label]) => {
    const onclick = () => {
      Object.assign(view, { sortBy: name, descending: key === name && !view.descending });
      drawTable();
    };
    const head = cell("th", name, element("button", { onclick }, label));
    if (name === key) head.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
    return head;
  });
  const rows = shown.slice(0, view.rows).map((run) => {
    const title = run.curves ? "Show its curves" : "Its curves were not fetched; see --curves";
    const box = { type: "checkbox", checked: view.ticked.has(run), disabled: !run.curves, title, onchange: () => toggle(run) };
    const link = element(run.url ? "a" : "span", { href: run.url, rel: "noreferrer", title: run.about.join("\n") }, run.name[1]);
    const cells = Object.keys(COLUMNS).map((name) => cell("td", name, name === "name" ? link : run[name][1]));
    return element("tr", { className: run.front ? "front" : "" }, element("td", {}, element("input", box)), ...cells);
  });
  byId("runs").tHead.replaceChildren(element("tr", {}, element("th", {}), ...heads));
  byId("runs").tBodies[0].replaceChildren(...rows);
  byId("count").textContent = `${shown.length.toLocaleString("en")} run${shown.length === 1 ? "" : "s"}`;
  byId("more").hidden = shown.length <= view.rows;
}

function filter() {
  view.rows = PAGE_ROWS;
  drawTable();
  return drawScatter(matching());
}

function chooseMetric() {
  const drawable = inGroup().filter((run) => run.curves);
  view.ticked = new Set(drawable.sort((a, b) => b.front - a.front).slice(0, 5));
  if (!byId("metric").value) byId("curve").value = "power";
  drawCurves();
  return filter();
}

function chooseProject() {
  offer(byId("metric"), inProject().map((run) => run.metric[0] ?? ""));
  const notes = new Map(caveats).get(byId("project").value);
  byId("caveats").replaceChildren(...(notes.length ? [element("p", { className: "caution" }, notes.join(" "))] : []));
  return chooseMetric();
}

byId("project").onchange = chooseProject;
byId("metric").onchange = chooseMetric;
byId("filter").oninput = byId("front").onchange = filter;
byId("curve").onchange = drawCurves;
byId("more").onclick = () => {
  view.rows *= 4;
  drawTable();
};
offer(byId("project"), runs.map((run) => run.project));
chooseProject().then((scatter) =>
  scatter.on("plotly_click", ({ points: [point] }) => {
    toggle(point.data.runs[point.pointIndex]);
    drawTable();
  }),
);
