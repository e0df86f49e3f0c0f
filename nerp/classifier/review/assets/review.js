// The review page. A decision is a label index, NO_CLASS, or null if the image is undecided.
// User-supplied text enters the page only as text nodes.

const $ = (selector, root = document) => root.querySelector(selector);
const payload = JSON.parse($("#payload").textContent);
const cards = [...document.querySelectorAll("article")];
const matchList = $("#matches");

const NO_CLASS = -1;
const MAX_MATCHES = 50;
const ARROW_KEY_STEPS = {ArrowLeft: -1, ArrowRight: 1};

const decisions = new Map(cards.map((card) => [card, null]));
const undoStack = [];
let currentCard = cards[0];

const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

// There is one entry per image, so that two tabs do not overwrite each other's decisions.
const getStorageKey = (card) => `nerp-review/${payload.id}/${card.dataset.index}`;

function useStorage(action) {
  try {
    action(localStorage);
  } catch {
    $("#no-storage").hidden = false;
  }
}

function restoreDecisions() {
  useStorage((storage) =>
    cards.forEach((card) => decisions.set(card, JSON.parse(storage.getItem(getStorageKey(card))))),
  );
  cards.forEach(showDecision);
  showProgress();
}

function storeDecision(card, decision) {
  decisions.set(card, decision);
  useStorage((storage) =>
    decision === null ? storage.removeItem(getStorageKey(card)) : storage.setItem(getStorageKey(card), decision),
  );
  showDecision(card);
  showProgress();
}

function applyDecision(card, decision) {
  if (decision !== decisions.get(card)) undoStack.push([card, decisions.get(card)]);
  storeDecision(card, decision);
}

function undoDecision() {
  const [card, decision] = undoStack.pop();
  storeDecision(card, decision);
  focusCard(card);
}

const getDecidedCards = () => cards.filter((card) => decisions.get(card) !== null);

function downloadManifest() {
  const formatRow = (card) =>
    `${payload.pathCells[card.dataset.index]},${payload.labelCells[decisions.get(card)] ?? ""}\n`;
  // Without the byte-order mark, Excel reads a CSV in the system code page.
  const href = URL.createObjectURL(
    new Blob(["\ufeffpath,label\n", ...getDecidedCards().map(formatRow)], {type: "text/csv"}),
  );
  createElement("a", {href, download: payload.manifestName}).click();
}

function showDecision(card) {
  const decision = decisions.get(card);
  card.classList.toggle("decided", decision !== null);
  for (const option of card.querySelectorAll(".option")) option.ariaPressed = Number(option.dataset.label) === decision;
  $(".clear-decision", card).hidden = decision === null;
  const status = $(".decision span", card);
  if (decision === null) status.replaceChildren("Not decided");
  else if (decision === NO_CLASS) status.replaceChildren("✓ None of these classes");
  else status.replaceChildren("✓ ", createElement("bdi", {textContent: payload.labels[decision]}));
}

function showProgress() {
  const count = getDecidedCards().length;
  $("progress").value = count;
  $("#progress").textContent = `${count} of ${cards.length} decided`;
  $("#undo").disabled = !undoStack.length;
  $("#save").disabled = !count;
}

function focusCard(card) {
  card.focus({preventScroll: true});
  card.scrollIntoView({block: "nearest"});
}

const moveFocus = (step) => focusCard(cards[cards.indexOf(currentCard) + step] ?? currentCard);

// The search ignores case, accents and the order of words.
const normalizeText = (text) =>
  text
    .normalize("NFKD")
    .replace(/\p{M}/gu, "")
    .toLowerCase()
    .replace(/[\s_]+/g, " ")
    .trim();
const normalizedLabels = payload.labels.map(normalizeText);

/** Return the indices of the labels that match `query`: exact matches first, then prefix matches. */
function searchLabels(query) {
  const normalizedQuery = normalizeText(query);
  const matchTests = [
    (label) => payload.labels[label] === query.trim(),
    (label) => normalizedLabels[label] === normalizedQuery,
    (label) => normalizedLabels[label].startsWith(normalizedQuery),
    () => true,
  ];
  const getRank = (label) => matchTests.findIndex((test) => test(label));
  return [...normalizedLabels.keys()]
    .filter((label) => normalizedQuery.split(" ").every((word) => normalizedLabels[label].includes(word)))
    .sort((a, b) => getRank(a) - getRank(b));
}

function showMatches(input) {
  const matches = searchLabels(input.value);
  const options = matches.slice(0, MAX_MATCHES).map((label) => {
    const option = createElement("bdi", {id: `match-${label}`, role: "option", textContent: payload.labels[label]});
    option.dataset.label = label;
    return option;
  });
  const hiddenCount = matches.length - options.length;
  const hint = hiddenCount ? `${hiddenCount} more: keep typing` : matches.length ? "" : "No class matches";
  matchList.replaceChildren(...options, createElement("small", {textContent: hint, hidden: !hint}));
  input.after(matchList);
  matchList.hidden = false;
  input.ariaExpanded = true;
  matchList.scrollIntoView({block: "nearest"});
  highlightOption(input, input.value.trim() ? options[0] : null);
}

const getHighlightedOption = () => $("[aria-selected=true]", matchList);

function highlightOption(input, option) {
  getHighlightedOption()?.removeAttribute("aria-selected");
  option?.setAttribute("aria-selected", true);
  option?.scrollIntoView({block: "nearest"});
  input.setAttribute("aria-activedescendant", option?.id ?? "");
}

function closeSearch(input) {
  matchList.hidden = true;
  input.ariaExpanded = false;
  input.value = "";
}

function selectOption(option) {
  option.click();
  moveFocus(1);
}

/** Return the action for a key press in a search field, or undefined. */
function getSearchAction({key, target}) {
  const options = [...matchList.querySelectorAll("[role=option]")];
  const step = {ArrowUp: -1, ArrowDown: 1}[key];
  if (step)
    return () =>
      highlightOption(target, options[options.indexOf(getHighlightedOption()) + step] ?? getHighlightedOption());
  if (key === "Escape") return () => focusCard(currentCard);
  if (key === "Enter" && getHighlightedOption()) return () => selectOption(getHighlightedOption());
}

/** Return the action for a key press outside the search fields, or undefined. */
function getPageAction({key, target}) {
  if (key in ARROW_KEY_STEPS) return () => moveFocus(ARROW_KEY_STEPS[key]);
  if (key === "/") return () => $("input", currentCard).focus();
  if (key === "Enter" && target.matches("button")) return;
  const name = key === "Backspace" ? "delete" : key.toLowerCase();
  const button = [...document.querySelectorAll("nav button"), ...currentCard.querySelectorAll("button")].find(
    (candidate) => candidate.dataset.key.toLowerCase() === name,
  );
  if (!button) return;
  if (button.matches("nav *")) return () => button.click();
  // A key must not label an image that the user cannot see.
  if (!currentCard.contains(target) || !isInViewport(currentCard)) return () => focusCard(currentCard);
  return () => (button.matches(".option") ? selectOption(button) : button.click());
}

function isInViewport(card) {
  const {top, bottom} = card.getBoundingClientRect();
  return top < innerHeight && bottom > Math.max(0, $("nav").getBoundingClientRect().bottom);
}

document.onkeydown = (event) => {
  if (!currentCard || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const action = (event.target.matches("input") ? getSearchAction : getPageAction)(event);
  if (!action) return;
  event.preventDefault();
  // Key auto-repeat must not accept a sequence of suggestions.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
};

for (const card of cards) {
  const input = $("input", card);
  input.onfocus = input.oninput = () => showMatches(input);
  input.onblur = () => closeSearch(input);
  card.addEventListener("focusin", () => (currentCard = card));
  card.onclick = (event) => {
    const control = event.target.closest("[data-label], .clear-decision");
    if (!control) return;
    event.preventDefault();
    applyDecision(card, control.dataset.label ? Number(control.dataset.label) : null);
    card.focus({preventScroll: true});
  };
}
matchList.onmousedown = (event) => event.preventDefault(); // the field would lose focus, and close before the click
$("#undo").onclick = undoDecision;
$("#save").onclick = downloadManifest;
window.onstorage = restoreDecisions;

restoreDecisions();
if (currentCard) focusCard(cards.find((card) => decisions.get(card) === null) ?? currentCard);
