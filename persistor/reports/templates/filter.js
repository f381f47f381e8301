// The filter. The page is whole without it.
"use strict";

const filter = document.getElementById("filter");
const search = filter.querySelector("input");
const buttons = [...filter.querySelectorAll("button")];
// A result, or a line of a scoreboard.
const results = [...document.querySelectorAll(".card > [data-labels]")];
const isPressed = (button) => button.getAttribute("aria-pressed") === "true";
const searchTexts = new Map();

function textOf(result) {
  if (!searchTexts.has(result)) {
    // Not headings and figures, which every result has.
    const parts = result.querySelectorAll(
      ".name, .runtime, .conditions > *, li, dd, .tensors td:first-child",
    );
    searchTexts.set(result, [...parts].map((part) => part.textContent).join("\n").toLowerCase());
  }
  return searchTexts.get(result);
}

function applyFilter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const labels = buttons.filter(isPressed).map((button) => button.value);
  for (const result of results) {
    const own = result.dataset.labels.split(" ");
    const hasLabel = !labels.length || labels.some((label) => own.includes(label));
    result.hidden = !(hasLabel && words.every((word) => textOf(result).includes(word)));
  }
  const isShown = (link) => !document.getElementById(link.hash.slice(1)).hidden;
  for (const row of document.querySelectorAll("#by-fixture tbody tr")) {
    row.hidden = ![...row.querySelectorAll("a")].some(isShown);
  }
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = !group.querySelector(".card > [data-labels]:not([hidden])");
  }
  const count = (list) => list.length.toLocaleString("en");
  const shown = results.filter((result) => !result.hidden);
  filter.querySelector("output").value = `${count(shown)} of ${count(results)} shown`;
}

function clearFilter() {
  search.value = "";
  buttons.forEach((button) => button.setAttribute("aria-pressed", "false"));
  applyFilter();
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target?.closest("[hidden]")) clearFilter();
  for (let fold = target; fold?.matches("details"); fold = fold.parentElement) fold.open = true;
}

for (const button of buttons) {
  button.addEventListener("click", () => {
    button.setAttribute("aria-pressed", String(!isPressed(button)));
    applyFilter();
  });
}
search.addEventListener("input", applyFilter);
document.addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
filter.hidden = false;
applyFilter();
reveal(location.hash);
