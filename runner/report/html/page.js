"use strict";
const form = document.getElementById("filter");
const rows = [...document.querySelectorAll("#cells tbody tr")];
const tiles = [...document.querySelectorAll(".tile")];

function filter() {
  const words = form.elements.words.value.toLowerCase().split(/\s+/).filter(Boolean);
  const outcomes = new Set(new FormData(form).getAll("outcome"));
  const shown = new Set();
  for (const row of rows) {
    const text = ` ${row.dataset.cell} ${row.dataset.words} `.toLowerCase();
    // A whole AXIS=VALUE must match whole, so that nodes=1 leaves out nodes=16.
    const matches = words.every((word) => text.includes(/=./.test(word) ? ` ${word} ` : word));
    row.hidden = !(matches && row.dataset.outcomes.split(" ").some((outcome) => outcomes.has(outcome)));
    if (!row.hidden) shown.add(row.dataset.cell);
  }
  for (const tile of tiles) {
    tile.classList.toggle("faded", !(shown.has(tile.dataset.cell) && outcomes.has(tile.dataset.outcome)));
  }
  form.elements.shown.value = `${shown.size} of ${rows.length} cells`;
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
form.hidden = false;
filter();
