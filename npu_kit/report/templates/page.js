"use strict";
document.body.classList.add("scripted");
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);

// Every row is in the file, but only the first matches are laid out.
const body = one("#table > tbody");
const rows = [...body.rows, ...one("#later-rows").content.children];
const selects = all("select[data-filter]");
const step = Number(one("#more-rows").dataset.step);
const headings = all("#table > thead th");
const rowWords = new Set(all("select[data-filter]:not([data-filter=module]) option").map((option) => option.value));
const texts = new Map();
let cardTexts = null; // by card, once a search has needed them
let order = rows;
let limit = step;

function textOf(row) {
  if (!texts.has(row)) texts.set(row, all("td:not(.rule)", row).map((cell) => cell.textContent).join(" ").toLowerCase());
  return texts.get(row);
}

function testFor(word) {
  // "float16" must not find bfloat16, nor "fail" a pass that another rule fails.
  if (word === "float16" || rowWords.has(word)) {
    return (row) => textOf(row).split(word).slice(0, -1).some((before) => !/[a-z]$/.test(before));
  }
  if (!cardTexts) readCards();
  return (row) => textOf(row).includes(word) || cardTexts[row.dataset.card]?.includes(word);
}

function testOf({ value, dataset: { filter } }) {
  // A module stands for its children too.
  return ({ dataset }) => dataset[filter] === value || (filter === "module" && dataset.module.startsWith(`${value}.`));
}

function show(count = step) {
  limit = count;
  const tests = one("#search").value.toLowerCase().split(/\s+/).filter(Boolean).map(testFor);
  tests.push(...selects.filter((select) => select.value).map(testOf));
  const matches = order.filter((row) => tests.every((test) => test(row)));
  body.replaceChildren(...matches.slice(0, limit));
  const shown = matches.length > limit ? `; the first ${limit.toLocaleString("en")} are shown` : "";
  const more = body.ariaBusy ? "; still searching the details" : "";
  one("#shown").textContent = `${matches.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} match${shown}${more}`;
  one("#more-rows").hidden = matches.length <= limit;
}

// The filters and the order belong to an entry of the browser's history.
const controls = [one("#search"), ...selects];
const state = () => ({ values: controls.map((control) => control.value), sorted: headings.map((heading) => heading.ariaSort) });

function changed() {
  history.replaceState(state(), "");
  show();
}

function restore() {
  const { values, sorted } = history.state ?? state();
  controls.forEach((control, at) => (control.value = values[at]));
  const at = sorted.findIndex(Boolean);
  sortBy(headings[at], sorted[at] === "ascending");
  changed();
}

function sortBy(heading, ascending) {
  headings.forEach((other) => (other.ariaSort = null));
  order = rows;
  if (!heading) return;
  const numeric = !heading.classList.contains("text");
  heading.ariaSort = ascending ? "ascending" : "descending";
  const compare = numeric ? (a, b) => (a > b) - (a < b) : new Intl.Collator("en", { numeric: true }).compare;
  const keyed = rows.map((row) => {
    const cell = row.cells[heading.cellIndex];
    const text = cell.dataset.sort ?? cell.textContent.trim();
    return { row, empty: !text, key: numeric ? Number(text.replace("Inf", "Infinity")) : text };
  });
  keyed.sort((a, b) => a.empty - b.empty || (ascending ? 1 : -1) * compare(a.key, b.key));
  order = keyed.map(({ row }) => row);
}

// The cards were escaped when the page was written, and are kept in compressed blocks.
const blocks = all("script[data-cards]");
const unpacked = [];

async function unpack(block) {
  const bytes = Uint8Array.from(atob(block.textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function cardOf(row) {
  const size = Number(blocks[0].dataset.cards);
  const block = Math.floor(row.dataset.card / size);
  return (await (unpacked[block] ??= unpack(blocks[block])))[row.dataset.card % size];
}

const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&#34;": '"', "&#39;": "'" };
// Every script imports nan and inf, and a plot may have "NaN/Inf" on an axis. Neither says anything about the case.
const UNSEARCHED = /<details class="script">.*?<\/details>|<svg .*?<\/svg>|<\/?span[^>]*>/gs;
const wordsOf = (html) =>
  html.replace(UNSEARCHED, "").replace(/<[^>]*>/g, " ").replace(/&[#\w]+;/g, (entity) => ENTITIES[entity] ?? entity).toLowerCase();

async function readCards() {
  cardTexts = [];
  body.ariaBusy = "true";
  cardTexts = (await Promise.all(blocks.map(async (block) => (await unpack(block)).map(wordsOf)))).flat();
  body.ariaBusy = null;
  show(limit);
}

body.addEventListener("click", async ({ target }) => {
  const row = target.closest("tr[data-card]");
  if (!row || target.closest("a")) return;
  if (row.nextElementSibling?.className === "opened") return row.nextElementSibling.remove();
  const opened = body.insertRow(row.sectionRowIndex + 1);
  opened.className = "opened";
  Object.assign(opened.insertCell(), { colSpan: row.cells.length, innerHTML: await cardOf(row) });
});

async function copy(script) {
  try {
    await navigator.clipboard.writeText(script.textContent);
    return true;
  } catch {
    // A page that comes over plain HTTP has no clipboard of its own.
    script.closest("details").open = true;
    getSelection().selectAllChildren(script);
    return document.execCommand("copy");
  }
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("button.copy")) return;
  target.textContent = (await copy(target.closest("details").querySelector("pre"))) ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (target.textContent = "Copy"), 3000);
});

one("#more-cards")?.addEventListener("click", async ({ target }) => {
  const cards = one("#cards");
  const [first, count] = [cards.children.length, Number(cards.dataset.count)];
  target.disabled = true;
  const more = await Promise.all(rows.slice(first, Math.min(first + 50, count)).map(cardOf));
  cards.insertAdjacentHTML("beforeend", more.join(""));
  Object.assign(target, { disabled: false, hidden: cards.children.length >= count });
});

for (const link of all('a[href="#cases"]')) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    history.pushState(null, "", "#cases");
    controls.forEach((control) => (control.value = link.dataset[control.dataset.filter] ?? ""));
    changed();
    one("#cases").scrollIntoView();
  });
}
for (const heading of headings) {
  heading.addEventListener("click", () => {
    sortBy(heading, heading.ariaSort ? heading.ariaSort === "descending" : heading.classList.contains("text"));
    changed();
  });
}
controls.forEach((control) => control.addEventListener("input", changed));
one("#more-rows").addEventListener("click", () => show(limit + 5 * step));
["popstate", "pageshow"].forEach((event) => addEventListener(event, restore));
