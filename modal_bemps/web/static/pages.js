// Keys, the search among classes, and saving without leaving the page. All else is plain forms.
"use strict";

// Milliseconds.
const TIMEOUT = 15000, POLL = 2000, LETTER_WAIT = 600, WORD_GAP = 1500;
const find = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const parsed = (html) => new DOMParser().parseFromString(html, "text/html");
let isSaving = false;

// The cookie has the token now. Keep it out of bookmarks and screenshots.
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

// Saving

// What was entered for a row but not saved, so that an undo or a new class doesn't lose it.
const drafts = new Map();
const shownRow = () => find("article")?.dataset.row;
const ticked = () => all(".choice :checked").map((box) => box.value);

function keepDraft() {
  const values = all("[data-draft]").map((field) => [field.id, field.value]);
  drafts.set(shownRow(), { values, ticks: ticked() });
}

function restoreDraft() {
  const draft = drafts.get(shownRow());
  if (!draft) return;
  for (const [id, value] of draft.values) find(`#${id}`).value = value;
  for (const box of all(".choice input")) box.checked = draft.ticks.includes(box.value);
  showTicks();
}

function showTicks() {
  if (find("#ticked")) find("#ticked").textContent = ticked().join(", ");
}

function show(page) {
  find("main").replaceWith(page.querySelector("main"));
  forgetKeys();
  restoreDraft();
  document.dispatchEvent(new Event("shown"));
  find("[autofocus]")?.focus();
}

// Autofocus alone may come a moment after the first key.
document.addEventListener("DOMContentLoaded", () => find("[autofocus]")?.focus());

// The page moves on only once the server has said that the change is on disk.
async function save(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  const options = { method: "POST", body, headers: { "X-Requested-With": "fetch" } };
  const response = await fetch(form.action, { ...options, signal: AbortSignal.timeout(TIMEOUT) })
    .catch(() => { throw new Error("The server does not answer. Is it still running?"); });
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  const page = parsed(text), url = new URL(response.url);
  if (form.id === "answer" && !url.searchParams.has("conflict")) drafts.delete(shownRow());
  if (page.body.dataset.screen !== document.body.dataset.screen) {
    url.hash = new URL(body.get("back") ?? "", url).hash;  // A list's place, which fetch drops.
    return location.assign(url);
  }
  show(page);
  history.replaceState(null, "", url);
  if (!("stay" in form.dataset)) scrollTo(0, 0);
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

document.addEventListener("click", (event) => {
  // The second click of a double click would land on the next row, or send a change again.
  if (event.detail > 1 && event.target.closest("button, .button")) event.preventDefault();
  if (event.target.matches("#new-class:not([open]) > summary")) {
    event.preventDefault();
    find("#new-class").open = true;
    find("#new-class [name=name]").focus();
  }
}, true);

// The search among classes

const words = (text) =>
  text.normalize("NFD").replace(/[\u0300-\u036f]/g, "").toLowerCase().replaceAll("_", " ").trim();
const shownChoices = () => all(".choice:not([hidden])");

// Show the classes whose names have every word, best fit first, and mark that one.
function searchClasses(text) {
  const query = words(text), parts = query.split(" "), choices = all(".choice");
  const name = (choice) => words(choice.querySelector(".name").textContent);
  const startsWords = (choice) => parts.every((part) => ` ${name(choice)}`.includes(` ${part}`));
  const rank = (choice) =>
    (name(choice) === query) + name(choice).startsWith(query) + startsWords(choice);
  choices.forEach((choice, place) => {
    choice.dataset.place ??= place;
    choice.hidden = !parts.every((part) => name(choice).includes(part));
  });
  choices.sort((a, b) => rank(b) - rank(a) || a.dataset.place - b.dataset.place);
  find(".choices").append(...choices);
  mark(query ? shownChoices()[0] : null);
}

function mark(choice) {
  find(".best")?.classList.remove("best");
  choice?.classList.add("best");
  choice?.scrollIntoView({ block: "nearest" });
}

function onKeyInSearch(event, field) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    event.preventDefault();
    const choices = shownChoices();
    mark(choices[Math.max(0, choices.indexOf(find(".best")) + step)] ?? choices.at(-1));
  } else if (event.key === "Enter") {
    event.preventDefault();
    if (field.value && !find(".best")) return;  // Stay in the field for a second try.
    find(".best")?.click();
  }
  if (event.key === "Enter" || event.key === "Escape") {
    searchClasses(field.value = "");
    field.blur();
  }
}

document.addEventListener("input", ({ target }) => {
  if (target.matches("#answer #search")) return searchClasses(target.value);
  if (!target.closest("#answer")) return;
  // In an empty number field, s and u are keys too.
  if (target.id === "number" && /^[su]$/i.test(target.value)) return waitForWord(target.value);
  keepDraft();
  showTicks();
});

// Keys. A letter acts only if no other follows it, so that a typed word labels nothing.

let digits = "", letter = null, wordEnds = 0;
const withKey = (key) => all("[data-key]").find((element) => element.dataset.key === key);

function showTyped(text) {
  if (find("#typed")) find("#typed").textContent = text;
}

function forgetKeys() {
  clearTimeout(letter?.timer);
  digits = "";
  letter = null;
  showTyped("");
}

function waitForWord(key) {
  forgetKeys();
  letter = { key: key.toLowerCase(), timer: setTimeout(pressLetter, LETTER_WAIT) };
  showTyped(`Typed ${key}`);
}

function pressLetter() {
  const { key } = letter, number = find("#number");
  forgetKeys();
  if (number?.value.toLowerCase() === key) number.value = "";
  withKey(key)?.click();
}

// Put the word where it was probably meant to go, or else ignore keys until it ends.
function startWord(event, text) {
  event.preventDefault();
  forgetKeys();
  const field = isSaving ? null : find("#search, #number");
  if (field) {
    field.focus();
    field.value = text;
    field.dispatchEvent(new Event("input", { bubbles: true }));
  } else {
    wordEnds = event.timeStamp + WORD_GAP;
    showTyped("Typing is ignored here. For a note, press . first.");
  }
}

// With many classes a key has several digits. They wait for the rest, however long that takes.
function pressDigit(digit) {
  const typed = digits + digit;
  forgetKeys();
  if (withKey(typed)) return withKey(typed).click();
  if (find(`[data-key^="${typed}"]`)) digits = typed;
  showTyped(digits ? `Typed ${digits}… Esc clears it.` : `No class has the key ${typed}.`);
}

function onKey(event) {
  const { key } = event, isLetter = /^\p{L}$/u.test(key), isPrintable = key.length === 1;
  if (event.timeStamp < wordEnds && (isPrintable || key === "Enter")) return startWord(event, key);
  if (letter && isPrintable) return startWord(event, letter.key + key);
  if (key === "Escape" || key === "Backspace") return forgetKeys();
  if (letter && key === "Enter") pressLetter();
  if (isLetter) {
    const isShortcut = withKey(key.toLowerCase()) && !isSaving && !digits;
    return isShortcut ? waitForWord(key) : startWord(event, key);
  }
  if (isSaving) return;
  const field = find({ "/": "#search", ".": "#note" }[key] ?? "#no-field");
  if (field) {
    event.preventDefault();
    field.focus();
  } else if (find("#number") && /^[-\d]$/.test(key)) {
    find("#number").focus();
  } else if (/^\d$/.test(key)) {
    pressDigit(key);
  } else if (withKey(key)) {
    event.preventDefault();
    withKey(key).click();
  } else if (isPrintable && key !== " ") {
    startWord(event, key);
  }
}

function onKeyInField(event, field) {
  if (field.matches("#answer #search")) return onKeyInSearch(event, field);
  if (letter && event.key === "Enter") {
    event.preventDefault();
    return pressLetter();
  }
  forgetKeys();
  const endsNote = event.key === "Enter" && field.id === "note" && find("button.choice");
  if (event.key === "Escape" || endsNote) field.blur();
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches("input:not([type=checkbox]), select")) return onKeyInField(event, event.target);
  if (event.key === "Enter" && event.target.matches("a, button, summary") && !letter) return;
  if (!event.repeat) onKey(event);
});

// What changes elsewhere

async function fetched(url) {
  const response = await fetch(url).catch(() => null);
  return response?.ok ? response.text() : null;
}

setInterval(async () => {
  if (document.hidden) return;
  const footer = find("#activity"), watched = find("[data-watch]");
  footer.innerHTML = (await fetched(footer.dataset.source)) ?? footer.innerHTML;
  // A page with no row left to label gets one as soon as there is one.
  const html = watched && (await fetched(location.href));
  if (!html || isSaving || !watched.isConnected) return;
  const page = parsed(html);
  if (page.querySelector("main").textContent !== find("main").textContent) show(page);
}, POLL);
