"use strict";
// Folds long replies, and searches and sorts the pairs. Without it, the page shows everything whole.

const PAGE = 8;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const matches = new WeakMap(); // For each reply, the ranges that the search found in it.
document.documentElement.classList.add("scripted");

// Fold a reply around what the reader is looking for: a match of the search, or else the evidence.
function fold(box) {
  const reply = box.parentElement;
  if (!box.offsetParent) return;
  const isCut = box.scrollHeight > box.clientHeight + 1;
  const target = [...(matches.get(reply) ?? []), ...all("mark.evidence", box)]
    .map((found) => found.getClientRects()[0]).find(Boolean);
  const top = target ? target.top - box.getBoundingClientRect().top + box.scrollTop : 0;
  box.scrollTop = top < box.clientHeight * 0.6 ? 0 : top - box.clientHeight * 0.35;
  reply.classList.toggle("cut-above", box.scrollTop > 0);
  reply.classList.toggle("cut-below", box.scrollTop + box.clientHeight < box.scrollHeight - 1);
  const button = reply.querySelector("button");
  const isWhole = reply.classList.contains("whole");
  button.hidden = !isCut && !isWhole;
  button.textContent = isWhole ? "Fold" : box.scrollTop > 0 ? "Show whole, from the start" : "Show whole";
}

const resized = new ResizeObserver((entries) => entries.forEach(({ target }) => fold(target)));
for (const box of all(".fold")) {
  const reply = box.parentElement;
  resized.observe(box);
  reply.addEventListener("change", () => fold(box));
  reply.querySelector("button").addEventListener("click", () => {
    if (!reply.classList.toggle("whole")) reply.scrollIntoView({ block: "nearest" });
  });
}

function rangesOf(pattern, root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const ranges = [];
  while (walker.nextNode()) {
    for (const match of walker.currentNode.data.matchAll(pattern)) {
      const range = new Range();
      range.setStart(walker.currentNode, match.index);
      range.setEnd(walker.currentNode, match.index + match[0].length);
      ranges.push(range);
    }
  }
  return ranges;
}

function highlight(pattern, pairs) {
  const found = [];
  for (const text of pairs.flatMap((pair) => all(".prompt, .fold", pair))) {
    found.push(pattern ? rangesOf(pattern, text) : []);
    if (text.matches(".fold")) {
      matches.set(text.parentElement, found.at(-1));
      fold(text);
    }
  }
  if (!CSS.highlights) return;
  CSS.highlights.set("search", found.flat().reduce((marks, range) => marks.add(range), new Highlight()));
}

function browse(list) {
  const [search, order, count, more] = ["search", "order", "count", "more"].map((id) => document.getElementById(id));
  const pairs = all(".pair", list);
  let limit = PAGE;

  function show() {
    const query = search.value.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+");
    const pattern = query && new RegExp(query, "giu");
    const { key, sign, only } = order.selectedOptions[0].dataset;
    const value = (pair) => (key in pair.dataset ? sign * pair.dataset[key] : Number.MAX_VALUE);
    const found = pairs
      .filter((pair) => !only || only in pair.dataset)
      .filter((pair) => !pattern || all(".text", pair).some((text) => text.textContent.search(pattern) >= 0))
      .sort((one, other) => value(one) - value(other));
    const shown = found.slice(0, limit);
    for (const pair of pairs) pair.hidden = !shown.includes(pair);
    list.prepend(...shown);
    count.textContent = `${found.length} of ${pairs.length} pairs`;
    more.hidden = found.length <= limit;
    more.textContent = `Show more (${found.length - limit} left)`;
    highlight(pattern, shown);
  }

  for (const control of [search, order]) control.addEventListener("input", () => { limit = PAGE; show(); });
  more.addEventListener("click", () => { limit += 3 * PAGE; show(); });
  show();
}
all("#pairs").forEach(browse);
