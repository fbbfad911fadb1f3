"use strict";
// Names and messages reach the page only as text nodes, never as markup.
const PAGE_ROWS = 100;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const rows = data.rows;
rows.forEach((row, index) => {
  row.index = index;
  row.words = `${row.name}\n${row.message ?? ""}`.toLowerCase();
});

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function scaled(value, units) {
  const [size, unit] = units.findLast(([size]) => value >= size * 0.9995) ?? units[0];
  return `${Number((value / size).toPrecision(3))} ${unit}`;
}
const numbers = new Intl.NumberFormat("en");
const count = (value) => numbers.format(value);
const size = (value) => scaled(value, [[1, "B"], [1e3, "kB"], [1e6, "MB"], [1e9, "GB"]]);
const hours = (value) => count(Number(value.toPrecision(3)));
const duration = (value) => scaled(value, [[1e-6, "µs"], [1e-3, "ms"], [1, "s"], [60, "min"]]);

function percent(value) {
  const text = Math.abs(100 * value).toFixed(1);
  return text === "0.0" ? "0%" : `${value < 0 ? "−" : "+"}${text}%`;
}

function beforeAndAfter(title, before, after, text) {
  return {
    title,
    key: (row) => row[after],
    cell: (row) => [make("span", { className: "quiet" }, `${text(row[before])} → `), text(row[after])],
  };
}

function figure(title, key, text, first = -1) {
  return { title, key, first, cell: (row) => [text(key(row))] };
}

function change(title, before, after) {
  return figure(title, (row) => (row[before] ? row[after] / row[before] - 1 : undefined), percent, 1);
}

const columns = [
  {
    title: "Model",
    first: 1,
    key: (row) => row.name,
    cell: (row) => [
      make("a", { href: `#model=${encodeURIComponent(row.name)}` }, row.name),
      row.change ? make("span", { className: "tag" }, row.change) : "",
      row.pinned ? make("span", { className: "tag" }, "pinned") : "",
    ],
  },
  {
    title: "Outcome",
    first: 1,
    key: (row) => row.index,
    cell: (row) => [make("span", { className: `badge ${row.outcome}` }, row.outcome)],
  },
  figure("Speed", (row) => row.speedup, (value) => `${value.toFixed(2)}x`),
  beforeAndAfter("CPU time", "latency_before_s", "latency_after_s", duration),
  beforeAndAfter("CPU hours a month", "monthly_cpu_hours_before", "monthly_cpu_hours_after", hours),
  { title: "Accuracy", key: (row) => row.budget_used, cell: (row) => [row.accuracy] },
  beforeAndAfter("Size", "bytes_before", "bytes_after", size),
  change("Change", "bytes_before", "bytes_after"),
  beforeAndAfter("Peak memory", "peak_bytes_before", "peak_bytes_after", size),
  beforeAndAfter("Nodes", "nodes_before", "nodes_after", count),
  figure("Arena", (row) => row.arena_bytes, size),
  figure("Time", (row) => row.seconds, duration),
].filter((column) => rows.some((row) => column.key(row) !== undefined));

const collator = new Intl.Collator("en", { numeric: true });
let sorted = rows;
let shown = rows;
let page = 0;

function sortBy(column) {
  const was = { ascending: 1, descending: -1 }[column.header.getAttribute("aria-sort")];
  const direction = was ? -was : (column.first ?? -1);
  columns.forEach(({ header }) => header.removeAttribute("aria-sort"));
  column.header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const keys = rows.map(column.key);
  const compare = typeof keys[0] === "string" ? collator.compare : (a, b) => a - b;
  const known = rows.filter((row) => keys[row.index] !== undefined);
  known.sort((a, b) => direction * compare(keys[a.index], keys[b.index]));
  sorted = known.concat(rows.filter((row) => keys[row.index] === undefined));
  filter();
}

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const [field, value] = byId("show").value.split(":");
  shown = sorted.filter(
    (row) => (!field || row[field] === value) && words.every((word) => row.words.includes(word)),
  );
  turnTo(0);
}

function turnTo(number) {
  page = number;
  const start = page * PAGE_ROWS;
  const listed = shown.slice(start, start + PAGE_ROWS);
  byId("table").tBodies[0].replaceChildren(...listed.map(tableRow));
  byId("count").textContent = shown.length
    ? `${count(start + 1)}–${count(start + listed.length)} of ${count(shown.length)}`
    : "No model matches";
  byId("back").disabled = page === 0;
  byId("next").disabled = start + PAGE_ROWS >= shown.length;
  byId("back").hidden = byId("next").hidden = rows.length <= PAGE_ROWS;
}

function tableRow(row) {
  const cell = (column) => make("td", {}, ...(column.key(row) === undefined ? [] : column.cell(row)));
  if (row.nodes_after !== undefined) return make("tr", {}, ...columns.map(cell));
  const why = make("td", { colSpan: Math.max(columns.length - 2, 1), className: "quiet" });
  why.textContent = why.title = row.message ?? "";
  return make("tr", {}, ...columns.slice(0, 2).map(cell), why);
}

async function sectionsOf(row) {
  const packed = atob(data.details[Math.floor(row.index / data.batch)]);
  const bytes = Uint8Array.from(packed, (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return (await new Response(stream).json())[row.index % data.batch];
}

function section({ title, facts, tables, picture, wide, side, prose }) {
  const line = (tag, cells) => make("tr", {}, ...cells.map((text) => make(tag, {}, text)));
  const pairs = facts.flatMap(([label, text]) => [make("dt", {}, label), make("dd", {}, text)]);
  // As an image, an SVG can run no script and load nothing.
  const src = picture && `data:image/svg+xml,${encodeURIComponent(picture)}`;
  return make(
    "section",
    { className: prose ? "wide prose" : wide ? "wide" : side ? "side" : "" },
    title && make("h3", {}, title),
    make("dl", { className: "facts" }, ...pairs),
    src ? make("img", { src, alt: "Buffers in the arena over time" }) : "",
    ...tables.map(([head, ...body]) =>
      make("table", {}, line("th", head), ...body.map((cells) => line("td", cells))),
    ),
  );
}

async function followAddress() {
  const name = new URLSearchParams(location.hash.slice(1)).get("model");
  const row = rows.find((row) => row.name === name);
  if (!row) return byId("detail").close();
  byId("sections").replaceChildren(...(await sectionsOf(row)).map(section));
  const badge = make("span", { className: `badge ${row.outcome}` }, row.outcome);
  byId("detail-name").replaceChildren(row.name, " ", badge);
  if (!byId("detail").open) byId("detail").showModal();
  byId("detail").scrollTop = 0;
}

for (const column of columns) {
  column.header = make("th", {}, make("button", { onclick: () => sortBy(column) }, column.title));
}
byId("table").tHead.append(make("tr", {}, ...columns.map(({ header }) => header)));
byId("search").oninput = byId("show").onchange = filter;
byId("back").onclick = () => turnTo(page - 1);
byId("next").onclick = () => turnTo(page + 1);
for (const button of document.querySelectorAll("[data-show]")) {
  button.onclick = () => {
    byId("search").value = "";
    byId("show").value = button.dataset.show;
    filter();
    byId("models").scrollIntoView();
  };
}
byId("detail").onclick = (event) => {
  const { left, right, top, bottom } = byId("detail").getBoundingClientRect();
  const outside = event.x < left || event.x > right || event.y < top || event.y > bottom;
  if (event.target === byId("detail") && outside) byId("detail").close();
};
byId("detail").onclose = () => {
  if (!byId("detail").open && location.hash.startsWith("#model=")) history.replaceState(null, "", "#");
};
window.onhashchange = followAddress;

const days = Math.floor((Date.now() / 1000 - byId("age").dataset.at) / 86400);
if (days > 1) byId("age").append(make("b", {}, ` (${days} days ago)`));
filter();
followAddress();
