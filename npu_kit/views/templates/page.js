"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);

// Every row is in the file, but only the first matches are laid out.
const body = one("#table > tbody");
const rows = [...body.rows, ...one("#later-rows").content.children];
const selects = all("select[data-filter]");
const step = Number(one("#more-rows").dataset.step);
const texts = new Map();
let order = rows;
let limit = step;

function textOf(row) {
  if (!texts.has(row)) texts.set(row, [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
  return texts.get(row);
}

function show(count = step) {
  limit = count;
  const words = one("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const chosen = selects.filter((select) => select.value);
  // "float16" must not find bfloat16, nor "fail" a pass that another rule fails.
  const facets = (word) => selects.filter((select) => [...select.options].some((option) => option.value === word));
  const tests = words.map((word) => {
    const [select] = facets(word);
    return select ? (row) => row.dataset[select.dataset.filter] === word : (row) => textOf(row).includes(word);
  });
  tests.push(...chosen.map((select) => (row) => row.dataset[select.dataset.filter] === select.value));
  const matches = order.filter((row) => tests.every((test) => test(row)));
  body.replaceChildren(...matches.slice(0, limit));
  const shown = matches.length > limit ? `; the first ${limit.toLocaleString("en")} are shown` : "";
  one("#shown").textContent = `${matches.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} match${shown}`;
  one("#more-rows").hidden = matches.length <= limit;
}

function sortBy(heading) {
  const numeric = !heading.classList.contains("text");
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : !numeric;
  all("#table > thead th").forEach((other) => (other.ariaSort = null));
  heading.ariaSort = ascending ? "ascending" : "descending";
  const compare = numeric ? (a, b) => (a > b) - (a < b) : new Intl.Collator("en", { numeric: true }).compare;
  const keyed = rows.map((row) => {
    const cell = row.cells[heading.cellIndex];
    const text = cell.dataset.sort ?? cell.textContent.trim();
    return { row, empty: !text, key: numeric ? Number(text.replace("Inf", "Infinity")) : text };
  });
  keyed.sort((a, b) => a.empty - b.empty || (ascending ? 1 : -1) * compare(a.key, b.key));
  order = keyed.map(({ row }) => row);
  show();
}

// The cards were escaped when the page was written, and are kept in compressed blocks.
const blocks = all("script[data-cards]");
const unpacked = [];

async function cardOf(row) {
  const size = Number(blocks[0].dataset.cards);
  const block = Math.floor(row.dataset.card / size);
  if (!unpacked[block]) {
    const bytes = Uint8Array.from(atob(blocks[block].textContent), (letter) => letter.charCodeAt(0));
    unpacked[block] = new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  }
  return (await unpacked[block])[row.dataset.card % size];
}

body.addEventListener("click", async ({ target }) => {
  const row = target.closest("tr[data-card]");
  if (!row || target.closest("a")) return;
  if (row.nextElementSibling?.className === "opened") return row.nextElementSibling.remove();
  const opened = body.insertRow(row.sectionRowIndex + 1);
  opened.className = "opened";
  Object.assign(opened.insertCell(), { colSpan: row.cells.length, innerHTML: await cardOf(row) });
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
  link.addEventListener("click", () => {
    one("#search").value = "";
    selects.forEach((select) => (select.value = link.dataset[select.dataset.filter] ?? ""));
    show();
  });
}
all("#table > thead th").forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
[one("#search"), ...selects].forEach((control) => control.addEventListener("input", () => show()));
one("#more-rows").addEventListener("click", () => show(limit + 5 * step));
show();
