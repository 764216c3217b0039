// The widget for spans: selecting words, and marking them with a class. It builds on pages.js.
//
// A span is [start, end, class]. Every offset comes from the server, as does the text, in a list of
// its characters. So nothing depends on how HTML or JavaScript would count them.
"use strict";

const TAP_REACH = 24;  // Pixels.
const LONGEST_TAG = 20;  // Characters.

let passage = null;  // What templates/widget_spans.html gives, or null on any other page.
let pieces = [];  // The text as drawn: { start, end, element, isWord }.
// The selection reaches from the word `anchor` to the word `focus`. Arrows go on from `cursor`.
let marking = { marks: [], suggestions: [], earlier: [], selection: null };
let isTouch = false, dragStart = null;

const overlaps = ([start, end], [otherStart, otherEnd]) => start < otherEnd && otherStart < end;
const rangeOf = ({ start, end }) => [start, end];
const textOf = ([start, end]) => passage.characters.slice(start, end).join("");
const drawnWords = () => pieces.filter((piece) => piece.isWord);
const wordsIn = (range) => drawnWords().filter((word) => overlaps(rangeOf(word), range));
const drawnSpans = () => [...marking.marks, ...marking.suggestions];
const spanAround = (word) => drawnSpans().find((span) => overlaps(span, rangeOf(word)));
const apartFrom = (spans, others) => spans.filter((span) => !others.some((other) => overlaps(span, other)));

function selectedRange() {
  if (!marking.selection) return null;
  const ends = [...marking.selection.anchor, ...marking.selection.focus];
  return [Math.min(...ends), Math.max(...ends)];
}

function selectedAmong(spans) {
  const range = selectedRange();
  return range && spans.find(([start, end]) => start === range[0] && end === range[1]);
}

// Drawing

function elementWith(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// The golden angle keeps the hues of neighbouring classes far apart.
function paint(element, name) {
  const number = all(".choice").find((choice) => choice.value === name)?.dataset.number ?? 0;
  element.style.setProperty("--hue", (number * 137.5) % 360);
}

function tagOf(name, isSuggested) {
  const characters = [...name];
  const short = characters.length > LONGEST_TAG ? `${characters.slice(0, LONGEST_TAG - 1).join("")}…` : name;
  const tag = elementWith("bdi", "tag", isSuggested ? `${short}?` : short);
  tag.title = name;
  return tag;
}

// Fill a box with the text, cut wherever a word or a span starts or ends. Return the pieces.
function drawText(box, marks, suggestions) {
  const spans = [...marks, ...suggestions];
  const ends = [...passage.words, ...spans].flatMap(([start, end]) => [start, end]);
  const cuts = [...new Set([0, ...ends, passage.characters.length])].sort((a, b) => a - b);
  let parent = box;
  box.replaceChildren();
  return cuts.slice(1).map((end, place) => {
    const start = cuts[place], span = spans.find((each) => overlaps(each, [start, end]));
    const isSuggested = suggestions.includes(span);
    if (span?.[0] === start) {
      parent = box.appendChild(elementWith("mark", isSuggested ? "suggestion" : "given"));
      paint(parent, span[2]);
    }
    const isWord = passage.words.some((word) => overlaps(word, [start, end]));
    const text = textOf([start, end]).replace(/\r\n?/g, "\n");
    const element = parent.appendChild(elementWith("span", isWord ? "word" : "", text));
    if (span?.[1] === end) {
      parent.append(tagOf(span[2], isSuggested));
      parent = box;
    }
    return { start, end, element, isWord };
  });
}

function drawMarks() {
  const { marks, suggestions, earlier } = marking;
  pieces = drawText(find("#words"), marks, suggestions);
  find("#marks").value = marks.length ? JSON.stringify(marks) : "";
  const left = suggestions.length ? `, without ${suggestions.length} suggested` : "";
  find("#save span").textContent = marks.length ? `Save ${marks.length}${left}` : "Save";
  find("#accept-all").disabled = !suggestions.length;
  find("#undo-mark").disabled = !earlier.length;
}

function drawSelection() {
  const range = selectedRange(), span = selectedAmong(drawnSpans());
  for (const piece of pieces) {
    const isSelected = Boolean(range) && overlaps(rangeOf(piece), range);
    piece.element.classList.toggle("selected", isSelected);
    piece.element.closest("mark")?.classList.toggle("chosen", isSelected && Boolean(span));
  }
  const isSuggested = marking.suggestions.includes(span);
  find("#accept").disabled = !isSuggested;
  find("#remove").disabled = !range || !drawnSpans().some((each) => overlaps(each, range));
  if (span) say(isSuggested ? "Suggested: " : "Marked: ", ...named(span));
  else if (range) say("Selected: ", quoted(range));
  else say(find("#said").dataset[matchMedia("(hover: none)").matches ? "touch" : "mouse"]);
}

function quoted(range) {
  const parts = textOf(range).trim().split(/\s+/);
  if (parts.length > 6) parts.splice(3, parts.length - 5, "…");
  return elementWith("bdi", "quoted", parts.join(" "));
}

const named = (span) => [quoted(span), " (", elementWith("bdi", "", span[2]), ")"];

function say(...parts) {
  find("#said").className = "quiet";
  find("#said").replaceChildren(...parts);
}

function refuse(...parts) {
  say(...parts);
  find("#said").className = "warning";
  find("#said").scrollIntoView({ block: "nearest" });
}

// Show the selection, and keep all of the work as the row's draft.
function update() {
  drawSelection();
  find("#marking").value = JSON.stringify(marking);
  keepDraft();
}

function openPassage() {
  dragStart = null;
  passage = JSON.parse(find("#passage")?.textContent ?? "null");
  if (!passage) return;
  const { marks, suggestions } = passage, draft = find("#marking").value;
  marking = draft ? JSON.parse(draft) : { marks, suggestions: apartFrom(suggestions, marks), earlier: [], selection: null };
  for (const choice of all(".choice")) paint(choice, choice.value);
  for (const version of all(".version")) drawText(version.querySelector(".words"), JSON.parse(version.dataset.spans), []);
  drawMarks();
  drawSelection();
}

document.addEventListener("DOMContentLoaded", openPassage);
document.addEventListener("shown", openPassage);

// Changing the marks

// Suggestions give way to marks.
function change(marks, suggestions = marking.suggestions) {
  marking.earlier.push({ marks: marking.marks, suggestions: marking.suggestions, selection: marking.selection });
  marking.marks = marks.toSorted((a, b) => a[0] - b[0]);
  marking.suggestions = apartFrom(suggestions, marks);
  drawMarks();
  update();
}

function markAs(name) {
  const range = selectedRange();
  if (!range) return refuse("Select the words first, and then their class.");
  const others = marking.marks.filter((mark) => mark !== selectedAmong(marking.marks));
  const obstacle = others.find((mark) => overlaps(mark, range));
  if (obstacle) return refuse("Spans can't overlap, and this overlaps ", ...named(obstacle), ". Remove that first.");
  change([...others, [...range, name]]);
}

function removeSelected() {
  const range = selectedRange();
  change(apartFrom(marking.marks, [range]), apartFrom(marking.suggestions, [range]));
  const freed = wordsIn(range);  // Whole words again, if a span cut through one.
  if (freed.length) select(freed[0], freed.at(-1));
  else selectNothing();
}

function undoMark() {
  Object.assign(marking, marking.earlier.pop());
  drawMarks();
  update();
}

function useVersion(version) {
  marking.selection = null;
  change(JSON.parse(version.dataset.spans));
  find("#words").scrollIntoView({ block: "nearest" });
}

// Each answer must be meant: an empty one is not saved by Enter, and "No entities" drops no marks.
function whyNotSaved(button) {
  const { marks, suggestions } = marking;
  if (button.name === "none" && marks.length) return "Some words are marked. Save them, or remove them first.";
  if (button.id !== "save" || marks.length) return null;
  if (suggestions.length) return "Nothing is saved: suggestions count only once you accept them.";
  return "Nothing is marked. If there is nothing to mark, answer “No entities”.";
}

const MARK_BUTTONS = {
  ".choice": (button) => markAs(button.value),
  "#accept": () => change([...marking.marks, selectedAmong(marking.suggestions)]),
  "#accept-all": () => change([...marking.marks, ...marking.suggestions]),
  "#remove": removeSelected,
  "#undo-mark": undoMark,
  ".version button": (button) => useVersion(button.closest(".version")),
};

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!passage || !button || isSaving) return;
  finishClassKey();
  const reason = whyNotSaved(button);
  if (reason) {
    event.preventDefault();
    return refuse(reason);
  }
  const [, action] = Object.entries(MARK_BUTTONS).find(([selector]) => button.matches(selector)) ?? [];
  if (!action) return;
  action(button);
  find("#words").focus({ preventScroll: true });  // Or Enter would press this button again.
});

// Selecting

function select(anchor, focus = anchor, cursor = focus) {
  marking.selection = { anchor: rangeOf(anchor), focus: rangeOf(focus), cursor: rangeOf(cursor) };
  update();
}

function selectNothing() {
  marking.selection = null;
  update();
}

// Select the span that a word is in, or else the word.
function selectAround(word) {
  const span = spanAround(word);
  if (!span) return select(word);
  const inside = wordsIn(span);
  select({ start: span[0], end: inside[0].end }, { start: inside.at(-1).start, end: span[1] }, word);
}

function extendTo(word) {
  const [start, end] = marking.selection?.anchor ?? rangeOf(word);
  select({ start, end }, word);
}

// A class's letter waits in case a word is being typed. It is meant for the selection as it was.
function finishClassKey() {
  if (letter && withKey(letter.key).matches(".choice")) pressLetter();
}

// Where the words are on the screen. One that is broken over lines has several boxes.
const boxesOf = (word) => [...word.element.getClientRects()].map((rect) => ({ word, rect }));
const wordBoxes = () => drawnWords().flatMap(boxesOf);
const middleX = ({ left, right }) => (left + right) / 2;
const middleY = ({ top, bottom }) => (top + bottom) / 2;
const gap = (value, low, high) => Math.max(low - value, value - high, 0);
const least = (boxes, cost) => boxes.toSorted((a, b) => cost(a.rect) - cost(b.rect))[0];
const onLineOf = (rect, boxes) => boxes.filter((box) => !gap(middleY(box.rect), rect.top, rect.bottom));

// Mouse and touch

// Return the word nearest to the pointer, on the nearest line. A class's tag stands for its span.
function wordAt({ target, clientX, clientY }, reach) {
  const tagged = target.closest?.("#words .tag")?.parentElement;
  if (tagged) return drawnWords().findLast((word) => tagged.contains(word.element));
  const boxes = wordBoxes();
  const gapY = (rect) => gap(clientY, rect.top, rect.bottom), gapX = (rect) => gap(clientX, rect.left, rect.right);
  const nearest = boxes.length && least(onLineOf(least(boxes, gapY).rect, boxes), gapX);
  return nearest && Math.hypot(gapX(nearest.rect), gapY(nearest.rect)) <= reach ? nearest.word : null;
}

// The first tap selects a word, and the second all up to another. A second on the same clears it.
function tap(word) {
  const range = selectedRange(), selected = range ? wordsIn(range) : [];
  const isSecond = selected.length === 1 && !selectedAmong(drawnSpans());
  if (!isSecond || marking.marks.includes(spanAround(word))) selectAround(word);
  else if (word === selected[0]) selectNothing();
  else extendTo(word);
}

document.addEventListener("pointerdown", (event) => { isTouch = event.pointerType !== "mouse"; });

// A finger that scrolls sends no mouse events, and one that taps does.
document.addEventListener("mousedown", (event) => {
  if (!event.target.closest("#words") || event.button || isSaving) return;
  const word = wordAt(event, TAP_REACH);
  event.preventDefault();
  find("#words").focus({ preventScroll: true });
  finishClassKey();
  if (!word) return selectNothing();
  const [drawn] = wordsIn(rangeOf(word));  // The class key may have drawn the text anew.
  if (isTouch) return tap(drawn);
  if (event.shiftKey) return extendTo(drawn);
  if (event.detail > 1) select(drawn);
  else selectAround(drawn);
  dragStart = { word: drawn, hasMoved: false };
});

document.addEventListener("mousemove", (event) => {
  if (!event.buttons) dragStart = null;
  if (!dragStart) return;
  const word = wordAt(event, Infinity);
  dragStart.hasMoved ||= word.start !== dragStart.word.start;
  if (dragStart.hasMoved) select(dragStart.word, word);
});

document.addEventListener("mouseup", () => { dragStart = null; });

// The browser has no selection of its own here.
document.addEventListener("copy", (event) => {
  if (document.activeElement.id !== "words" || !marking.selection || !getSelection().isCollapsed) return;
  event.preventDefault();
  event.clipboardData.setData("text/plain", textOf(selectedRange()));
});

// Keys. Arrows go by where words are on the screen, so they point the right way in any script.

// Return the boxes of the line below a word, or with a step of -1 above it.
function lineBeside(word, step) {
  const { rect } = boxesOf(word).at(step > 0 ? -1 : 0), boxes = wordBoxes();
  const beyond = boxes.filter((box) => (step > 0 ? middleY(box.rect) > rect.bottom : middleY(box.rect) < rect.top));
  return beyond.length ? onLineOf(least(beyond, (other) => step * other.top).rect, boxes) : [];
}

function wordBelow(word, step) {
  const x = middleX(boxesOf(word)[0].rect);
  return least(lineBeside(word, step), (rect) => gap(x, rect.left, rect.right))?.word;
}

// Return the word to the right, or with a step of -1 to the left. Past the line's end, go on reading.
function wordBeside(word, step) {
  const direction = ({ start }) => (passage.rightToLeft.some((range) => overlaps(range, [start, start + 1])) ? -1 : 1);
  const onward = step * direction(word);
  const { rect } = boxesOf(word).at(onward > 0 ? -1 : 0);
  const ahead = onLineOf(rect, wordBoxes()).filter((box) => box.word !== word && step * (middleX(box.rect) - middleX(rect)) > 0);
  if (ahead.length) return least(ahead, (other) => step * middleX(other)).word;
  const line = lineBeside(word, onward);
  return least(line, (other) => onward * direction(line[0].word) * middleX(other))?.word;
}

const MOVES = {
  ArrowRight: (word) => wordBeside(word, 1),
  ArrowLeft: (word) => wordBeside(word, -1),
  ArrowDown: (word) => wordBelow(word, 1),
  ArrowUp: (word) => wordBelow(word, -1),
  Home: () => drawnWords()[0],
  End: () => drawnWords().at(-1),
};

// Return the word that a key leads to. Without Shift, a span is passed in one step.
function destination({ key, shiftKey }) {
  const { selection } = marking, move = MOVES[key];
  if (!selection || key === "Home" || key === "End") return MOVES[key === "End" ? key : "Home"]();
  const span = !shiftKey && selectedAmong(drawnSpans());
  const passed = new Set(wordsIn(shiftKey ? selection.focus : selection.cursor).slice(-1));
  for (const word of passed) {  // Where two directions meet, a key leads back and forth.
    const next = move(word);
    if (!next || !span || spanAround(next) !== span) return next;
    passed.add(next);
  }
  return null;
}

function moveCursor(event) {
  finishClassKey();
  find("#words").focus({ preventScroll: true });
  const word = destination(event);
  if (!word) return;
  if (event.shiftKey) extendTo(word);
  else selectAround(word);
  word.element.scrollIntoView({ block: "nearest" });
}

// Return what a key does in this widget, if anything.
function actionOf(event) {
  const { key, target } = event;
  const press = (selector) => () => event.repeat || find(selector).click();
  if (event.ctrlKey || event.metaKey) {
    const isZ = /^[a-z]$/.test(key) ? key === "z" : event.code === "KeyZ";  // On a keyboard without Latin letters.
    return isZ && !event.shiftKey && press("#undo-mark");
  }
  if (key in MOVES) return () => moveCursor(event);
  if (letter || digits || event.timeStamp < wordEnds) return null;  // The key is for what is being typed.
  if (key === " " && marking.selection && !target.matches("button, summary")) return press("#accept");
  if (key === "=") return press("#accept-all");  // The + key, without Shift.
  if (key === "Backspace" || key === "Delete") return press("#remove");
  return key === "Escape" && selectNothing;
}

document.addEventListener("keydown", (event) => {
  if (!passage || isSaving || event.altKey || event.target.matches("input")) return;
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault();
  event.stopPropagation();
  action();
}, true);
