"use strict";

const SAVED = {
  left: "left is better", right: "right is better", tie: "a tie", "both-bad": "both bad", skip: "skipped",
};
// Nobody reads a pair in less time than this, in milliseconds, so a press within it is a slip.
const PAUSE = 450;
const SHORT_HISTORY = 400; // Earlier turns with fewer characters than this are not worth folding.
const $ = (id) => document.getElementById(id);
const buttons = [...document.querySelectorAll("button")];
const tab = (sessionStorage.tab ??= String(Math.random()));
const answered = []; // The tokens of this tab's answers, which undo takes back before any other tab's.
let view = {};
let isBusy = false;
let pausedUntil = 0;
let lastPressed;
// The server escapes the file's text as it renders it. No other string may become HTML.
const rendered = window.trustedTypes?.createPolicy("rendered", { createHTML: (html) => html });

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function turn({ role, text, html, lang }) {
  const source = element("div", text);
  source.className = html ? "text raw" : text.trim() ? "text" : "text empty";
  const body = element("div", source);
  if (html) {
    body.prepend(element("div"));
    Object.assign(body.firstChild, { className: "text formatted", innerHTML: rendered?.createHTML(html) ?? html });
  }
  for (const form of body.children) Object.assign(form, { dir: "auto", lang });
  return Object.assign(element("div", element("h4", role), body), { className: "turn" });
}

// The last turn is what the replies answer. The others fold under a line that counts them.
function conversation(turns) {
  const earlier = turns.slice(0, -1);
  if (!earlier.length) return turns.map(turn);
  const summary = element("summary", `${earlier.length} earlier turn${earlier.length > 1 ? "s" : ""}`);
  const history = element("details", summary, ...earlier.map(turn));
  history.open = earlier.map(({ text }) => text).join("").length < SHORT_HISTORY;
  return [history, turn(turns.at(-1))];
}

function showPair() {
  $("prompt").replaceChildren(...conversation(view.prompt));
  for (const part of ["left", "right"]) $(part).replaceChildren(...view[part].map(turn));
  $("pair").animate({ opacity: [0.2, 1] }, PAUSE);
  $("remark").textContent = [
    JSON.stringify(view.left) === JSON.stringify(view.right) && "The two are the same.",
    view.is_second_opinion && "Someone else has labelled this pair. Both answers count.",
  ].filter(Boolean).join(" ");
}

function show() {
  $("who").textContent = `${view.name} · ${view.file}`;
  $("count").textContent = `${view.done} of ${view.total}`;
  Object.assign($("progress"), { max: view.total, value: view.done });
  $("pair").hidden = !view.token;
  $("finished").hidden = Boolean(view.token);
  for (const button of buttons) button.disabled = !(button.dataset.choice ? view.token : view.can_undo);
  const row = ([name, text]) => element("tr", element("th", name), element("td", text));
  if (view.token) showPair();
  else $("summary").replaceChildren(...view.summary.map(row));
  window.scrollTo(0, 0);
}

// The page moves on only once the server has said that the answer is on disk.
async function send(route, fields, saved = "") {
  isBusy = true;
  let problem = "";
  try {
    const response = await fetch(route, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ tab, ...fields }),
    });
    const body = await response.json();
    if (response.ok) view = body;
    else problem = body.error;
  } catch {
    problem = "The server does not answer. Start kleash label again, then try once more.";
  }
  $("problem").hidden = !problem;
  $("problem").textContent = problem && `${saved && "Not saved. "}${problem}`;
  $("saved").textContent = problem ? "" : saved;
  if (!problem) show();
  if (saved) pausedUntil = performance.now() + PAUSE;
  isBusy = false;
  return !problem;
}

async function press(button) {
  if (button.disabled) return;
  const { choice } = button.dataset;
  // Each press starts the pause again, since a remote desktop sends a held key as many separate presses.
  // Undo may follow an answer at once.
  const isSlip = performance.now() < pausedUntil && (choice || button === lastPressed);
  pausedUntil = performance.now() + PAUSE;
  lastPressed = button;
  if (isSlip && !isBusy) $("saved").textContent = "That press came too soon after the last, and was ignored.";
  if (isSlip || isBusy) return;
  const { token } = view;
  if (choice) {
    if (await send("answer", { token, choice }, `Saved: ${SAVED[choice]}.`)) answered.push(token);
  } else if (await send("undo", { token: answered.at(-1) ?? view.undo_token }, "Your answer was taken back.")) {
    answered.pop();
  }
}

for (const button of buttons) {
  button.addEventListener("click", (event) => {
    if (event.detail > 0) button.blur(); // Or the space bar, meant to scroll, would answer again.
    if (event.detail < 2) press(button); // The second half of a double click is no answer.
  });
}
document.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault(); // It would click the focused button.
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key.toLowerCase() === "r") $("raw").click();
  const button = buttons.find((each) => each.dataset.keys.split(" ").includes(event.key.toLowerCase()));
  if (!button || (event.shiftKey && event.key.startsWith("Arrow"))) return;
  event.preventDefault();
  press(button);
});
send("pair", {});
