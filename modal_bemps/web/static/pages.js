// Keys, the search among classes, and saving without leaving the page. All else is plain forms.
"use strict";

const TIMEOUT = 15000, POLL = 2000, KEY_GAP = 1500;
const find = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const words = (text) => text.toLowerCase().replaceAll("_", " ").trim();
let isSaving = false, typed = "", typedAt = 0;

// The cookie has the token now. Keep it out of bookmarks and screenshots.
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

// The page moves on only once the server has said that the answer is on disk.
async function save(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  const options = { method: "POST", body, headers: { "X-Requested-With": "fetch" } };
  const response = await fetch(form.action, { ...options, signal: AbortSignal.timeout(TIMEOUT) })
    .catch(() => { throw new Error("The server does not answer. Is it still running?"); });
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  if (!["/", "/row"].includes(new URL(response.url).pathname)) return location.assign(response.url);
  find("main").replaceWith(new DOMParser().parseFromString(text, "text/html").querySelector("main"));
  history.replaceState(null, "", response.url);
  scrollTo(0, 0);
  find("[autofocus]")?.focus();
}

document.addEventListener("submit", async (event) => {
  if (!("quick" in event.target.dataset)) return;
  event.preventDefault();
  if (isSaving) return;
  isSaving = true;
  const problem = find("#problem");
  try {
    await save(event.target, event.submitter);
    problem.hidden = true;
  } catch (error) {
    problem.textContent = `Not saved. ${error.message}`;
    problem.hidden = false;
  }
  isSaving = false;
});

// The second click of a double click would land on the next row, or send a change again.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button, .button")) event.preventDefault();
}, true);

// Return the classes whose names have every word, best fit first, and hide the others.
function searchClasses(query) {
  const name = (choice) => words(choice.querySelector(".name").textContent);
  const fits = (choice) => query.split(" ").every((word) => name(choice).includes(word));
  const rank = (choice) => (name(choice) === query) + name(choice).startsWith(query);
  for (const choice of all(".choice")) choice.hidden = !fits(choice);
  return all(".choice:not([hidden])").sort((a, b) => rank(b) - rank(a));
}

document.addEventListener("input", (event) => {
  if (event.target.id === "search") searchClasses(words(event.target.value));
  const ticked = find("#ticked");
  if (ticked) ticked.textContent = all(".choice :checked").map((box) => box.value).join(", ");
});

function onKeyInField(event, field) {
  const isClassSearch = field.id === "search" && field.form.id === "answer";
  if (event.key === "Enter" && isClassSearch) {
    event.preventDefault();
    const [best] = searchClasses(words(field.value));
    if (!best) return;  // Stay in the field, or the letters of a second try would label rows.
    if (words(field.value)) best.click();
  } else if (event.key === "Enter" && field.id === "note" && find("button.choice")) {
    field.blur();
  } else if (field.id === "number" && /^[su]$/.test(event.key)) {
    onKey(event);
  }
  if (event.key === "Escape" || (event.key === "Enter" && isClassSearch)) {
    if (isClassSearch) searchClasses(field.value = "");
    field.blur();
  }
}

// With many classes a key has several digits.
function onKey(event) {
  const field = find({ "/": "#search", ".": "#note" }[event.key] ?? "#no-field");
  if (field) {
    event.preventDefault();
    return field.focus();
  }
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  typed = (/^\d$/.test(key) && event.timeStamp - typedAt < KEY_GAP ? typed : "") + key;
  typedAt = event.timeStamp;
  const target = all("[data-key]").find((element) => element.dataset.key === typed);
  if (target || !/^\d+$/.test(typed) || !find(`[data-key^="${typed}"]`)) typed = "";
  if (target) {
    event.preventDefault();
    target.click();
  }
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches("input:not([type=checkbox]), select")) return onKeyInField(event, event.target);
  if (event.key === "Enter" && event.target.matches("a, button, summary")) return;
  if (!event.repeat && !isSaving) onKey(event);
});

setInterval(async () => {
  const response = document.hidden ? null : await fetch("/activity").catch(() => null);
  if (response?.ok) find("#activity").innerHTML = await response.text();
}, POLL);
