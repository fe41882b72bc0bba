"use strict";

const SAVED = {
  left: "left is better", right: "right is better", tie: "a tie", "both-bad": "both bad", skip: "skipped",
};
const $ = (id) => document.getElementById(id);
const buttons = [...document.querySelectorAll("button")];
const tab = (sessionStorage.tab ??= String(Math.random()));
const answered = []; // The tokens of this tab's answers, which undo takes back before any other tab's.
let view = {};
let isBusy = false;

// Text from the file only ever becomes a text node.
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function turn({ role, text }) {
  const body = element("div", text);
  body.className = text.trim() ? "text" : "text empty";
  body.dir = "auto";
  const made = element("div", element("h4", role), body);
  made.className = "turn";
  return made;
}

function showPair() {
  for (const part of ["prompt", "left", "right"]) $(part).replaceChildren(...view[part].map(turn));
  $("remark").textContent = [
    JSON.stringify(view.left) === JSON.stringify(view.right) && "The two are the same.",
    view.is_second_opinion && "Someone else has labelled this pair. Both answers count.",
  ].filter(Boolean).join(" ");
  // A long conversation opens at its last turn, which is what the replies answer.
  $("prompt").scrollTop = $("prompt").lastChild.offsetTop - $("prompt").firstChild.offsetTop;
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
  isBusy = false;
  return !problem;
}

async function press(button) {
  // A key pressed while an answer is being saved would judge a pair that has not been seen.
  if (isBusy || button.disabled) return;
  const { choice } = button.dataset;
  const { token } = view;
  if (choice) {
    if (await send("answer", { token, choice }, `Saved: ${SAVED[choice]}.`)) answered.push(token);
  } else if (await send("undo", { token: answered.at(-1) ?? "" }, "Your answer was taken back.")) {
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
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const button = buttons.find((each) => each.dataset.keys.split(" ").includes(event.key.toLowerCase()));
  if (!button || (event.shiftKey && event.key.startsWith("Arrow"))) return;
  event.preventDefault();
  press(button);
});
send("pair", {});
